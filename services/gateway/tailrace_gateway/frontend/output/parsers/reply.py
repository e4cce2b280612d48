"""Turns a reply's text into its parts: thoughts first, then stop strings, and then tool calls."""

from dataclasses import dataclass

from tailrace_gateway.frontend.formats.patterns import NEVER
from tailrace_gateway.frontend.formats.thoughts import ThoughtForm
from tailrace_gateway.frontend.output.delta import Delta, Reasoning
from tailrace_gateway.frontend.output.parsers.calls import CallParser, CallParsing
from tailrace_gateway.frontend.output.parsers.thoughts import ThoughtParser
from tailrace_gateway.frontend.output.stop_strings import StopStrings


@dataclass(frozen=True, kw_only=True)
class ReplyParsing:
    """It is stored with a resumable call, so never rename a field, and give a new one a default."""

    thought: ThoughtForm | None = None
    is_thought_open: bool = False  # The prompt has already begun it.
    includes_reasoning: bool = True
    calls: CallParsing | None = None


class ReplyParser:
    """A stop string does not end a thought, or no answer would come."""

    def __init__(self, parsing: ReplyParsing, stop_strings: StopStrings, request_id: bytes) -> None:
        self._includes_reasoning = parsing.includes_reasoning
        self._stop_strings = stop_strings
        self._calls = CallParser(parsing.calls, request_id) if parsing.calls else None
        self._thoughts = None
        if parsing.thought:
            self._thoughts = ThoughtParser(
                parsing.thought,
                is_open=parsing.is_thought_open,
                call_start=self._calls.marked_start if self._calls else NEVER,
            )

    def feed(self, piece: str, delta: Delta, *, may_stop: bool) -> None:
        """Take one token's text, and add to `delta` what is now certain."""
        thoughts = self._thoughts
        if not thoughts:
            self._add([piece], delta, may_stop=may_stop)
            return
        was_thinking = thoughts.is_thinking
        self._add(thoughts.feed(piece), delta, may_stop=may_stop)
        if was_thinking or thoughts.is_thinking:
            delta.num_reasoning_tokens += 1

    def finish(self, last_piece: str, delta: Delta) -> None:
        """Add whatever was held back to the last delta, and correct its finish reason."""
        if self._stop_strings.matched is None:
            parts: list[Reasoning | str] = [last_piece]
            if self._thoughts:
                is_cut_short = delta.finish_reason == "length"
                parts = self._thoughts.finish(last_piece, is_cut_short=is_cut_short)
            self._add(parts, delta, may_stop=False)
            self._add_text(self._stop_strings.held, delta)
        if self._calls:
            self._calls.finish(delta)

    def _add(self, parts: list[Reasoning | str], delta: Delta, *, may_stop: bool) -> None:
        for part in parts:
            if self._stop_strings.matched is not None:
                return
            if isinstance(part, str):
                self._add_text(self._stop_strings.feed(part, may_stop=may_stop), delta)
            elif self._includes_reasoning:
                delta.add(part)

    def _add_text(self, text: str, delta: Delta) -> None:
        if text and self._calls:
            self._calls.feed(text, delta)
        elif text:
            delta.add(text)
