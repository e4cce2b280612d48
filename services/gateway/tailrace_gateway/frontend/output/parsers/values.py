"""Reads a value as any model writes it, and writes it as JSON while it is still arriving.

One notation covers JSON, Python's literals and Gemma's, since models mix them.
"""

import json
from collections.abc import Callable, Collection

from tailrace_gateway.frontend.formats.calls import GEMMA_QUOTE
from tailrace_gateway.frontend.formats.parameters import TYPE_NAMES
from tailrace_gateway.frontend.formats.patterns import END, NEVER, SPACE, any_of, loosely
from tailrace_gateway.frontend.output.parsers.reader import Parser, Reader, Sink

MAX_DEPTH = 64
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
NUMBER = r"-?(?:0|[1-9][0-9]{0,400})(?:\.[0-9]{1,400})?(?:[eE][+-]?[0-9]{1,3})?(?![\w.])"
CONSTANT = r"(?:[Tt]rue|[Ff]alse|null|None)(?!\w)"
QUOTE = any_of(['"', "'", loosely(GEMMA_QUOTE)])
STRING_ENDS = {
    '"': '"',
    # Some templates leave a quote in a Python string unescaped, and their models learn that.
    "'": rf"'(?={SPACE}(?:[,:)\]}}]|{END}))",
    GEMMA_QUOTE: loosely(GEMMA_QUOTE),
}
BARE_KEY = r"""[^\s:=,(){}\[\]"'<][^:=,(){}\n]{0,255}(?=[:=])"""
ESCAPE = (
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"""|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|["'\\/bfnrt])?"""
)
BRACKETS = {"{": r"\}", "[": r"\]", "(": r"\)"}


class MalformedError(Exception):
    """The text is not what its form allows. The reader stands at the first part that is wrong."""


class ValueParser:
    def __init__(self, reader: Reader, write: Sink, interruption: str = NEVER) -> None:
        """A string that reaches `interruption` is taken to lack its closing quote."""
        self._reader = reader
        self._write = write
        self._interruption = interruption

    def read_value(self, types: Collection[str] = (), depth: int = 0) -> Parser[None]:
        """With `types`, a quoted number or a bare word becomes what the schema asks for."""
        reader = self._reader
        yield from reader.take(SPACE)
        if (yield from reader.peek(QUOTE)):
            if types and "string" not in types:
                self._write(as_typed_json((yield from self.collect_string()), types))
            else:
                self._write('"')
                yield from self._read_string(lambda text: self._write(escaped(text)))
                self._write('"')
        elif word := (yield from reader.take(any_of([NUMBER, CONSTANT]))):
            text = CONSTANTS.get(word[0], word[0])
            wants_text = "string" in types and text != "null" and not has_type(text, types)
            self._write(f'"{word[0]}"' if wants_text else text)
        elif depth >= MAX_DEPTH:
            raise MalformedError
        elif (yield from reader.peek(r"\{")):
            yield from self.read_object(lambda _: self.read_value(depth=depth + 1))
        else:
            closer = BRACKETS[(yield from self.expect(r"[\[(]"))]
            self._write("[")
            yield from self.read_items(closer, lambda: self.read_value(depth=depth + 1), ", ")
            self._write("]")

    def read_object(self, read_member: Callable[[str], Parser[None]]) -> Parser[None]:
        """Read a map, or a Python call's arguments. `read_member` reads the value of one key."""

        def read_pair() -> Parser[None]:
            key = yield from self.read_key()
            self._write(f'"{escaped(key)}": ')
            yield from read_member(key)

        closer = BRACKETS[(yield from self.expect(r"[{(]"))]
        self._write("{")
        yield from self.read_items(closer, read_pair, ", ")
        self._write("}")

    def read_items(
        self, closer: str, read_item: Callable[[], Parser[None]], separator: str = ""
    ) -> Parser[None]:
        is_first = True
        while not (yield from self._reader.take(SPACE + closer)):
            if not is_first:
                yield from self.expect(",")
                if (yield from self._reader.take(SPACE + closer)):
                    return
                self._write(separator)
            is_first = False
            yield from read_item()

    def read_key(self) -> Parser[str]:
        if not (yield from self._reader.peek(SPACE + QUOTE)):
            key = yield from self.expect(BARE_KEY)
            yield from self.expect("[:=]")
            return key.rstrip()
        key = yield from self.collect_string()
        if not (yield from self._reader.take(SPACE + "[:=]")):
            self._write(f'"{escaped(key)}"')  # so that no text is lost
            raise MalformedError
        return key

    def collect_string(self) -> Parser[str]:
        pieces: list[str] = []
        try:
            yield from self._read_string(pieces.append)
        except MalformedError:
            self._write('"' + escaped("".join(pieces)))  # so that no text is lost
            raise
        return "".join(pieces)

    def expect(self, pattern: str) -> Parser[str]:
        match = yield from self._reader.take(f"{SPACE}({pattern})")
        if not match:
            raise MalformedError
        return str(match[1])

    def _read_string(self, sink: Sink) -> Parser[None]:
        reader = self._reader
        quote = yield from self.expect(QUOTE)
        end = STRING_ENDS[quote]
        backslash = NEVER if quote == GEMMA_QUOTE else r"\\"
        while (yield from reader.read_until(any_of([end, backslash, self._interruption]), sink)):
            if (yield from reader.take(end)):
                return
            if not (yield from reader.peek(backslash)):
                break
            sink(unescaped((yield from self.expect(ESCAPE))))
        raise MalformedError


def escaped(text: str) -> str:
    """Half of a surrogate pair cannot be sent as UTF-8, so it stays an escape."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()


def unescaped(escape: str) -> str:
    """A backslash that begins no escape, as in a regular expression's \\d, stands for itself."""
    if escape in ("\\", "\\'"):
        return escape[-1]
    if escape.startswith("\\x"):
        return chr(int(escape[2:], 16))
    return str(json.loads(f'"{escape}"'))


def as_typed_json(text: str, types: Collection[str]) -> str:
    """Return the value that `text` spells if it has one of `types`, and otherwise the string."""
    reader = Reader()
    reader.add(text.strip())
    reader.has_all = True
    pieces: list[str] = []
    try:
        next(ValueParser(reader, pieces.append).read_value(), None)
    except MalformedError:
        return f'"{escaped(text)}"'
    value = "".join(pieces)
    is_typed = reader.is_at_end and not value.startswith('"') and has_type(value, types)
    return value if is_typed else f'"{escaped(text)}"'


def has_type(json_text: str, types: Collection[str]) -> bool:
    """No `types` means any."""
    own = TYPE_NAMES[type(json.loads(json_text))]
    numbers = {"integer", "number"}
    return not types or own in types or (own in numbers and not numbers.isdisjoint(types))
