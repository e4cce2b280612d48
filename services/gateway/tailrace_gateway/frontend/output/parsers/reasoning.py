"""Parts a reply's opening thought from the rest."""

from tailrace_gateway.frontend.output.stop_strings import partial_match

OPEN, CLOSE = "<think>", "</think>"


class ReasoningSplitter:
    def __init__(self, *, opened: bool) -> None:
        """`opened` if the prompt ends inside a thought."""
        self._opened, self._state, self._held = opened, "start", ""

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the content that are certain now."""
        text, reasoning, self._held = self._held + piece, "", ""
        if self._state == "start":
            if (begun := text.lstrip()).startswith(OPEN):
                self._state, text = "thinking", begun[len(OPEN) :]
            elif OPEN.startswith(begun) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "thinking" if self._opened else "content"
        if self._state == "thinking":
            reasoning, closed, text = text.partition(CLOSE)
            if not closed:
                safe = len(reasoning) if last else partial_match(reasoning, CLOSE)
                self._held = reasoning[safe:]
                return reasoning[:safe], ""
            self._state = "gap"
        if self._state == "gap" and (text := text.lstrip()):
            self._state = "content"
        return reasoning, text
