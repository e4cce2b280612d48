"""Reads one tool call in the syntax of its form, and passes its arguments on as JSON."""

from collections.abc import Callable, Collection, Mapping

from tailrace_gateway.frontend.formats.calls import NAME, ArgumentTags, CallForm
from tailrace_gateway.frontend.formats.parameters import ParameterTypes
from tailrace_gateway.frontend.formats.patterns import (
    END,
    KEY,
    SPACE,
    CallPatterns,
    any_of,
    loosely,
)
from tailrace_gateway.frontend.output.parsers.reader import Parser, Reader, Sink
from tailrace_gateway.frontend.output.parsers.values import (
    QUOTE,
    MalformedError,
    ValueParser,
    as_typed_json,
    escaped,
)

# How a value of each type begins. A tagged value that begins in none of these ways is a string.
BEGINNINGS = {
    "array": r"\[",
    "boolean": "[Tt]rue|[Ff]alse",
    "integer": r"-?[0-9]",
    "null": "null|None",
    "number": r"-?[0-9]",
    "object": r"\{",
}


class ArgumentsParser:
    """Holds a call back until it has a name and a first key, since it cannot be taken back.

    `announce` then gets the name, and returns the sink for the arguments.
    """

    def __init__(
        self,
        reader: Reader,
        form: CallForm,
        patterns: CallPatterns,
        tools: Mapping[str, ParameterTypes],
        announce: Callable[[str], Sink],
        *,
        needs_known_tool: bool,
    ) -> None:
        self._needs_known_tool = needs_known_tool
        self.is_complete = False  # whether all of the arguments have been read
        self._reader = reader
        self._form = form
        self._patterns = patterns
        self._tools = tools
        self._announce = announce
        self._name = ""
        self._held: list[str] = []
        self._sink: Sink | None = None
        self._values = ValueParser(reader, self.write, patterns.interruption)

    @property
    def is_announced(self) -> bool:
        return self._sink is not None

    def read(self, name: str) -> Parser[None]:
        """`name` is empty if it is still to come. Raise MalformedError if the call is broken."""
        if name:
            self._set_name(name)
        if self._form.syntax == "envelope":
            yield from self._read_envelope()
        elif self._form.tags:
            yield from self._read_tagged(self._form.tags)
        else:
            yield from self._read_arguments()

    def write(self, text: str) -> None:
        if self._sink:
            self._sink(text)
        else:
            self._held.append(text)

    def _set_name(self, name: str) -> None:
        is_plain_name = name and escaped(name) == name
        if name not in self._tools and (self._needs_known_tool or not is_plain_name):
            raise MalformedError
        self._name = name

    def _confirm(self) -> None:
        if self._name and not self._sink:
            self._sink = self._announce(self._name)
            self._sink("".join(self._held))

    def _types(self, key: str) -> Collection[str]:
        return self._tools.get(self._name, {}).get(key, ())

    def _read_arguments(self) -> Parser[None]:
        def read_value(key: str) -> Parser[None]:
            self._confirm()
            yield from self._values.read_value(self._types(key))

        yield from self._values.read_object(read_value)
        self.is_complete = True
        self._confirm()

    def _read_envelope(self) -> Parser[None]:
        reader = self._reader
        others = ValueParser(reader, lambda _: None, self._patterns.interruption)

        def read_member() -> Parser[None]:
            key = yield from others.read_key()
            if key == "name" and not self._name:
                self._set_name((yield from others.collect_string()))
            elif key not in ("arguments", "parameters") or self.is_complete:
                if self._needs_known_tool and not self._name and key != "type":
                    raise MalformedError  # It is the answer's own JSON, which must not be held up.
                yield from others.read_value()
            elif (yield from reader.peek(SPACE + QUOTE)):
                self.write(
                    (yield from self._values.collect_string()).encode(errors="replace").decode()
                )
                self.is_complete = True
            elif not (yield from reader.take(SPACE + "null")):
                yield from self._read_arguments()
            if self.is_complete:
                self._confirm()

        yield from others.expect(r"\{")
        yield from others.read_items(r"\}", read_member)
        if not self._name:
            raise MalformedError
        if not self.is_complete:
            self.write("{}")
            self.is_complete = True
        self._confirm()

    def _read_tagged(self, tags: ArgumentTags) -> Parser[None]:
        reader = self._reader
        patterns = self._patterns
        head = SPACE + loosely(tags.head).replace(NAME, KEY)
        tail = loosely(tags.tail)
        padding = f"(?:{tags.padding})?"
        call_end = SPACE + any_of([patterns.end_mark, END])
        # A value may hold any tag, so it ends only where what follows fits too.
        last_mark = SPACE + loosely(self._form.tail) + any_of([patterns.head, SPACE + END])
        value_end = padding + any_of([f"{tail}(?={head}|{call_end})", f"(?={last_mark})"])

        self.write("{")
        separator = ""
        while argument := (yield from reader.take(head + padding)):
            self._confirm()
            key = argument["name"].strip()
            self.write(f'{separator}"{escaped(key)}": ')
            separator = ", "
            yield from self._read_tagged_value(self._types(key), value_end)
            yield from reader.take(value_end)
        is_ended = yield from reader.peek(call_end)
        if not is_ended or (reader.is_cut_short and (yield from reader.peek(SPACE + END))):
            raise MalformedError
        self.write("}")
        self.is_complete = True
        self._confirm()

    def _read_tagged_value(self, types: Collection[str], end: str) -> Parser[None]:
        reader = self._reader
        beginnings = [BEGINNINGS.get(name, "") for name in types or BEGINNINGS]
        if (yield from reader.peek(SPACE + any_of(beginnings))):
            if types and "string" not in types and (yield from reader.peek(SPACE + r"[\[{]")):
                yield from ValueParser(reader, self.write, end).read_value()
                yield from reader.take(rf"\s{{0,32}}?(?={end})")
            else:
                self.write(as_typed_json((yield from reader.collect_until(end)), types))
            return
        self.write('"')
        if not (yield from reader.read_until(end, lambda text: self.write(escaped(text)))):
            raise MalformedError
        self.write('"')
