"""Lets a parser read text that is still arriving as if it had all of it.

A parser is a generator, which yields when it needs more text. It learns whether a pattern matches
only once no further text could change that. So how the text was split cannot change the result.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import NamedTuple, TypeVar

import regex

Result = TypeVar("Result")
Parser = Generator[None, None, Result]
Sink = Callable[[str], object]


class Compiled(NamedTuple):
    pattern: regex.Pattern[str]
    # It never matches in full, so it tries every way, and matches in part if one runs out of text.
    doubt: regex.Pattern[str]


@lru_cache(1024)
def compiled(pattern: str) -> Compiled:
    doubt = regex.compile(f"(?:{pattern})(*FAIL)", regex.DOTALL)
    return Compiled(regex.compile(pattern, regex.DOTALL), doubt)


class Reader:
    def __init__(self) -> None:
        self.has_all = False
        self.is_cut_short = False  # The text ended because it was too long.
        self.num_reread = 0  # characters
        self._text = ""
        self._position = 0
        self._checkpoint: int | None = None

    @property
    def is_at_end(self) -> bool:
        return self.has_all and self._position == len(self._text)

    def add(self, piece: str) -> None:
        if self._checkpoint is None:
            self._text = self._text[self._position :]
            self._position = 0
        self._text += piece

    def set_checkpoint(self) -> None:
        self._checkpoint = self._position

    def drop_checkpoint(self) -> None:
        self._checkpoint = None

    def go_back(self) -> None:
        assert self._checkpoint is not None
        self.num_reread += self._position - self._checkpoint
        self._position = self._checkpoint
        self._checkpoint = None

    def peek(self, pattern: str) -> Parser[regex.Match[str] | None]:
        wanted = compiled(pattern)
        while not self.has_all and wanted.doubt.match(self._text, self._position, partial=True):
            yield
        return wanted.pattern.match(self._text, self._position)

    def take(self, pattern: str) -> Parser[regex.Match[str] | None]:
        match = yield from self.peek(pattern)
        if match:
            self._position = match.end()
        return match

    def read_until(self, pattern: str, sink: Sink) -> Parser[bool]:
        """Give `sink` the text before the next match, as it comes. Return whether there is one."""
        wanted = compiled(pattern)
        while True:
            certain = len(self._text)
            if not self.has_all:
                doubt = wanted.doubt.search(self._text, self._position, partial=True)
                certain = doubt.start() if doubt else certain
            match = wanted.pattern.search(self._text, self._position)
            if match and (match.start() < certain or self.has_all):
                self._pass_on(match.start(), sink)
                return True
            self._pass_on(certain, sink)
            if self.has_all:
                return False
            yield

    def collect_until(self, pattern: str) -> Parser[str]:
        pieces: list[str] = []
        yield from self.read_until(pattern, pieces.append)
        return "".join(pieces)

    def pass_on_character(self, sink: Sink) -> None:
        self._pass_on(min(self._position + 1, len(self._text)), sink)

    def _pass_on(self, end: int, sink: Sink) -> None:
        text = self._text[self._position : end]
        self._position = end
        if text:
            sink(text)
