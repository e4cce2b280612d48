"""Separates a thought as release 920afdb did, so that its streams resume with the same events."""

from typing import Literal

from tailrace_gateway.frontend.output.stop_strings import partial_match

THINK_START = "<think>"
THINK_END = "</think>"


class ReasoningParser:
    """Only a thought at the very start counts. The whitespace that follows it is dropped."""

    def __init__(self, *, opened: bool) -> None:
        """`opened` says that the prompt ends inside a thought, so the reply needs no start tag."""
        self._opened = opened
        self._state: Literal["start", "thinking", "after_thought", "content"] = "start"
        self._held = ""  # text that may turn out to be part of a tag

    def feed(self, piece: str, *, is_last: bool) -> tuple[str, str]:
        """Return the reasoning and the content that are now certain."""
        text = self._held + piece
        self._held = ""
        reasoning = ""
        if self._state == "start":
            stripped = text.lstrip()
            if stripped.startswith(THINK_START):
                self._state = "thinking"
                text = stripped.removeprefix(THINK_START)
            elif THINK_START.startswith(stripped) and not is_last:
                self._held = text
                return "", ""
            else:
                self._state = "thinking" if self._opened else "content"
        if self._state == "thinking":
            reasoning, end_tag, text = text.partition(THINK_END)
            if not end_tag:
                safe_length = len(reasoning) if is_last else partial_match(reasoning, THINK_END)
                self._held = reasoning[safe_length:]
                return reasoning[:safe_length], ""
            self._state = "after_thought"
        if self._state == "after_thought":
            text = text.lstrip()
            if text:
                self._state = "content"
        return reasoning, text
