"""Finds the tool calls in a reply, in any of the forms that its model may write."""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import Any

from tailrace_gateway.frontend.formats.calls import CallForm
from tailrace_gateway.frontend.formats.parameters import ParameterTypes
from tailrace_gateway.frontend.formats.patterns import END, NEVER, SPACE, CallPatterns, any_of
from tailrace_gateway.frontend.formats.response_template import ResponseTemplate
from tailrace_gateway.frontend.formats.writing import as_json
from tailrace_gateway.frontend.output.delta import Delta, Part, ToolCall
from tailrace_gateway.frontend.output.parsers.arguments import ArgumentsParser
from tailrace_gateway.frontend.output.parsers.reader import Parser, Reader, Sink
from tailrace_gateway.frontend.output.parsers.values import MalformedError, as_typed_json, escaped

# Text that only looks like a call is read twice. Past this much of it, the rest is taken as text,
# or a reply of nothing else would take quadratic time.
MAX_REREAD = 1 << 18


@dataclass(frozen=True, kw_only=True)
class CallParsing:
    """It is stored with a resumable call, so never rename a field, and give a new one a default."""

    forms: tuple[CallForm, ...]
    tools: dict[str, ParameterTypes]  # by name
    parallel: bool = True  # If it is False, every call after the first is dropped.
    only_at_start: bool = False  # A grammar allows either calls or an answer.
    is_named: bool = False  # As in OpenAI's API, such a reply finishes with "stop".
    short_ids: bool = False  # Mistral's templates take only ids of nine letters and digits.
    response_template: dict[str, Any] | None = None


class CallParser:
    """Holds text back while it may be a call. What turns out not to be one is given out as text."""

    def __init__(self, parsing: CallParsing, request_id: bytes) -> None:
        self._parsing = parsing
        self._request_id = request_id
        self._patterns = {form: CallPatterns(form, parsing.tools) for form in parsing.forms}
        marked = (patterns for form, patterns in self._patterns.items() if form.is_marked)
        self.marked_start = any_of(patterns.start for patterns in marked)
        # The forms in which a run of calls was broken off. The rest of it lacks the opening.
        self._interrupted: set[CallForm] = set()
        self._num_calls = 0
        self._ends_inside_call = False
        self._parts: list[Part] = []
        self._reader = Reader()
        self._parser = self._read_reply()

    def feed(self, text: str, delta: Delta) -> None:
        """Add to `delta` the parts that are now certain."""
        self._reader.add(text)
        next(self._parser, None)
        for part in self._parts:
            delta.add(part)
        self._parts.clear()

    def finish(self, delta: Delta) -> None:
        """Add the rest to the last delta, and correct its finish reason."""
        self._reader.has_all = True
        self._reader.is_cut_short = delta.finish_reason == "length"
        self.feed("", delta)
        has_calls = self._num_calls and not (self._ends_inside_call or self._parsing.is_named)
        if delta.finish_reason == "stop" and has_calls:
            delta.finish_reason = "tool_calls"

    def _read_reply(self) -> Parser[None]:
        reader = self._reader
        add_text = self._parts.append
        if self._parsing.only_at_start:
            yield from self._read_calls()
            yield from reader.read_until(NEVER, add_text)
            return
        while (yield from reader.read_until(self._start(), add_text)) and not reader.is_at_end:
            if not (yield from self._read_calls()):
                reader.pass_on_character(add_text)

    def _start(self) -> str:
        if self._reader.num_reread > MAX_REREAD:
            return NEVER
        starts = [patterns.start for patterns in self._patterns.values()]
        for form, patterns in self._patterns.items():
            if form in self._interrupted:
                starts.append(patterns.later_start)
        return SPACE + any_of(starts)

    def _read_calls(self) -> Parser[bool]:
        """Read the calls that begin here, and return whether there are any."""
        reader = self._reader
        for form, patterns in self._patterns.items():
            is_call = yield from self._read_call(form, SPACE + patterns.opening)
            if not is_call and form in self._interrupted:
                is_call = yield from self._read_call(form, "", needs_known_tool=True)
            if is_call:
                yield from self._read_later_calls(form)
                yield from reader.take(SPACE + END)
                return True
            if form.opening and (yield from reader.peek(SPACE + patterns.start)):
                self._interrupted.add(form)
        return False

    def _read_later_calls(self, form: CallForm) -> Parser[None]:
        reader = self._reader
        patterns = self._patterns[form]
        self._interrupted.discard(form)
        while True:
            while (yield from reader.take(patterns.filler)):
                pass
            if form.is_single or (yield from reader.take(SPACE + any_of([patterns.closing, END]))):
                return
            if not (yield from self._read_call(form, "")):
                break
        if form.opening and (yield from reader.peek(SPACE + patterns.later_start)):
            self._interrupted.add(form)

    def _read_call(
        self, form: CallForm, opening: str, *, needs_known_tool: bool = False
    ) -> Parser[bool]:
        """If no call begins here, the reader stays where it is."""
        reader = self._reader
        patterns = self._patterns[form]
        reader.set_checkpoint()
        head = yield from reader.take(opening + patterns.head)
        if not head:
            reader.go_back()
            return False
        if form.syntax == "template":
            return (yield from self._read_by_template(head[0], patterns))

        tools = self._parsing.tools
        call = ArgumentsParser(
            reader,
            form,
            patterns,
            tools,
            self._announce,
            needs_known_tool=needs_known_tool or not form.is_marked,
        )
        only_name = next(iter(tools)) if not patterns.start else ""
        try:
            yield from call.read(head.groupdict().get("name") or only_name)
        except MalformedError:
            if not call.is_announced:
                reader.go_back()
                return False
            # The rest stays in the arguments as it is, so that the client sees what is wrong.
            sink = self._parts.append if call.is_complete else call.write
            yield from reader.read_until(patterns.boundary, sink)
            self._ends_inside_call = reader.is_at_end and not call.is_complete
        return True

    def _read_by_template(self, head: str, patterns: CallPatterns) -> Parser[bool]:
        """Only Transformers knows this syntax, and it parses a call once that is whole."""
        reader = self._reader
        assert self._parsing.response_template
        body = yield from reader.collect_until(patterns.end_mark)
        tail = yield from reader.take(patterns.end_mark)
        template = ResponseTemplate(self._parsing.response_template)
        calls = template.parse_calls(head + body + (tail[0] if tail else ""))
        if not calls or not all(isinstance(call.arguments, dict) for call in calls):
            reader.go_back()
            return False
        for name, arguments in calls:
            types = self._parsing.tools.get(name, {})
            members = [
                f'"{escaped(key)}": {typed_value(value, types.get(key, ("string",)))}'
                for key, value in arguments.items()
            ]
            self._announce(escaped(name))("{" + ", ".join(members) + "}")
        return True

    def _announce(self, name: str) -> Sink:
        self._reader.drop_checkpoint()
        index = self._num_calls
        if index and not self._parsing.parallel:
            return lambda _: None
        self._num_calls += 1
        # The id comes from the request's, so that a resumed stream gives the same one.
        digest = hashlib.sha256(b"%b:%d" % (self._request_id, index)).hexdigest()
        call_id = digest[:9] if self._parsing.short_ids else f"call_{digest[:24]}"
        self._parts.append(ToolCall(index=index, arguments="", id=call_id, name=name))
        return partial(self._add_arguments, index)

    def _add_arguments(self, index: int, text: str) -> None:
        if text:
            self._parts.append(ToolCall(index=index, arguments=text))


def typed_value(value: Any, types: tuple[str, ...]) -> str:
    if isinstance(value, str):
        return as_typed_json(value, types)
    return as_json(value).encode(errors="backslashreplace").decode()
