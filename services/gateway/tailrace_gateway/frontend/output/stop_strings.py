"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back only the text that could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops, self._include = stops, include
        self.held = ""
        self.matched: str | None = None

    def feed(self, piece: str, *, armed: bool = True) -> str:
        """Return the text that is now safe to send. Only a match that ends in `piece` counts."""
        if not self._stops:
            return piece
        text, old = self.held + piece, len(self.held)
        if armed:
            found = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops]
            if matches := [(at + len(stop), at, stop) for at, stop in found if at >= 0]:
                end, start, self.matched = min(matches)
                self.held = ""
                return text[: end if self._include else start]
        safe = min(partial_match(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` starts that is a proper prefix of `stop`."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
