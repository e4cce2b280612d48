"""Separates a reply's thoughts from the rest of it."""

from tailrace_gateway.frontend.formats.patterns import NEVER, SPACE, any_of, loosely
from tailrace_gateway.frontend.formats.thoughts import ThoughtForm
from tailrace_gateway.frontend.output.delta import Reasoning
from tailrace_gateway.frontend.output.parsers.reader import Parser, Reader


class ThoughtParser:
    """A thought counts only at the very start, unless the reply is a series of messages."""

    def __init__(self, form: ThoughtForm, *, is_open: bool, call_start: str = NEVER) -> None:
        """`is_open` says that the prompt ends in a thought. `call_start` matches a tool call."""
        self.is_thinking = is_open
        self._form = form
        self._call_start = call_start
        self._opening = form.opening_pattern or loosely(form.opening)
        if form.opening.endswith("\n") and not form.opening_pattern:
            self._opening += "\n?"
        self._closing = form.closing_pattern or loosely(form.closing)
        self._parts: list[Reasoning | str] = []
        self._reader = Reader()
        self._parser = self._read_reply()

    def feed(self, piece: str) -> list[Reasoning | str]:
        """Return what is now certain."""
        self._reader.add(piece)
        next(self._parser, None)
        parts = self._parts
        self._parts = []
        return parts

    def finish(self, last_piece: str, *, is_cut_short: bool) -> list[Reasoning | str]:
        self._reader.has_all = True
        self._reader.is_cut_short = is_cut_short
        return self.feed(last_piece)

    def _read_reply(self) -> Parser[None]:
        reader = self._reader
        if (yield from reader.take(SPACE + any_of([self._opening]))) or self.is_thinking:
            yield from self._read_thought()
        framing = self._form.framing_pattern
        marker = any_of([self._call_start, self._opening, framing]) if framing else NEVER
        while (yield from reader.read_until(marker, self._add_text)):
            if call_head := (yield from reader.take(self._call_start)):
                self._add_text(call_head[0])  # A part of it may look like framing.
            elif (yield from reader.take(self._opening)):
                yield from self._read_thought()
            else:
                yield from reader.take(framing)

    def _read_thought(self) -> Parser[None]:
        reader = self._reader
        self.is_thinking = True
        yield from reader.read_until(any_of([self._closing, self._call_start]), self._add_thought)
        # A model may muse about a call. It is a real one only if the reply ends with no closing.
        from_call_on = yield from reader.collect_until(self._closing)
        is_closed = yield from reader.take(self._closing)
        self.is_thinking = False
        if from_call_on and (is_closed or reader.is_cut_short):
            self._add_thought(from_call_on)
        elif from_call_on:
            self._add_text(from_call_on)
        if not self._form.has_messages:
            yield from reader.take(SPACE)

    def _add_text(self, text: str) -> None:
        self._parts.append(text)

    def _add_thought(self, text: str) -> None:
        self._parts.append(Reasoning(text))
