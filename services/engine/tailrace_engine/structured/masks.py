"""Grammars and bad words: which tokens a request may sample next, given those that it has."""

import copy
import math
from array import array
from collections.abc import Iterable
from typing import Protocol

from tailrace_engine.messages import AddRequest


class ConstraintError(Exception):
    """Fails one request."""


class Matcher(Protocol):
    """A position in a grammar. Its methods raise ConstraintError if the grammar fails."""

    def consume(self, token: int, *, may_be_slow: bool) -> None: ...

    def allowed(self) -> tuple[int, bool]:
        """Return a bit for each token that may follow, and whether the text may end here."""

    def copy(self) -> "Matcher": ...


class Constraint:
    """One request's grammar and bad words. Its state follows from the request's tokens alone.

    A set of tokens is held as an integer with a bit for each token id.
    """

    def __init__(self, add: AddRequest, matcher: Matcher | None, vocab_size: int) -> None:
        sampling = add.sampling
        self._matcher = matcher
        self._sampling = sampling
        self._vocab_size = vocab_size
        self._stops = bits_of(sampling.stop_token_ids, vocab_size)
        # Tokens are packed so that a long bad word is compared in one call.
        self._output = bytearray()
        self._bad_words = [(packed(word[:-1]), word[-1]) for word in sampling.bad_words]
        # The grammar does not constrain reasoning, which may open only with the first token.
        self._is_thinking = False
        self._may_think = False
        if sampling.thinking:
            opens, closes = sampling.thinking
            marks = (token for token in reversed(add.prompt) if token in sampling.thinking)
            self._is_thinking = next(marks, None) == opens
            # A template turns thinking off by ending the prompt with empty reasoning.
            self._may_think = closes not in add.prompt[-4:]

    def copy(self) -> "Constraint":
        """Return one that shares nothing that changes, so another thread may use it."""
        twin = copy.copy(self)
        twin._matcher = self._matcher and self._matcher.copy()
        twin._output = self._output.copy()
        return twin

    def append(self, token: int, *, may_be_slow: bool) -> None:
        if self._is_thinking:
            self._is_thinking = token != self._sampling.thinking[1]
        elif self._may_think and token == self._sampling.thinking[0]:
            self._is_thinking = True
        elif self._matcher and token not in self._sampling.stop_token_ids:
            self._matcher.consume(token, may_be_slow=may_be_slow)
        self._may_think = False
        self._output += packed([token])

    def mask(self) -> bytes:
        allowed = (1 << self._vocab_size) - 1
        if self._matcher and self._is_thinking:
            allowed &= ~self._stops
        elif self._matcher:
            allowed &= self._grammatical(self._matcher)
        banned = [last for before, last in self._bad_words if self._output.endswith(before)]
        if banned:
            allowed &= ~bits_of(banned, self._vocab_size)
        if not allowed:
            raise ConstraintError("no token can follow: the constraints exclude one another")
        return allowed.to_bytes(math.ceil(self._vocab_size / 8), "little")

    def _grammatical(self, matcher: Matcher) -> int:
        allowed, may_end = matcher.allowed()
        if allowed and self._may_think:
            allowed |= 1 << self._sampling.thinking[0]
        if may_end:
            allowed |= self._stops
        return allowed


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> (token % 8) & 1)


def packed(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()


def bits_of(tokens: Iterable[int], vocab_size: int) -> int:
    bits = bytearray(math.ceil(vocab_size / 8))
    for token in tokens:
        if token < vocab_size:
            bits[token // 8] |= 1 << (token % 8)
    return int.from_bytes(bits, "little")
