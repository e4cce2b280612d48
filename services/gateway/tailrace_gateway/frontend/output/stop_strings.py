"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back only the text that could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        """With `include`, the stop string that matches stays in the text."""
        self.held = ""
        self.matched: str | None = None
        self._stops = stops
        self._include = include

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        """Return the text that is now safe to send. Only a match that ends in `piece` counts."""
        text = self.held + piece
        matches = self._find_matches(text) if may_stop else []
        if matches:
            # The match that ends first wins. Of those that end together, the longest does.
            end, start, self.matched = min(matches)
            self.held = ""
            return text[:end] if self._include else text[:start]
        safe_length = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self.held = text[safe_length:]
        return text[:safe_length]

    def _find_matches(self, text: str) -> list[tuple[int, int, str]]:
        """The end, the start and the string of each stop's first match that ends in new text."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self.held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return matches


def partial_match(text: str, stop: str) -> int:
    """The first index from which the rest of `text` could grow into `stop`, or else len(text)."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
