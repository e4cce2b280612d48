"""Grammars and bad words: which tokens a request may draw next, given those that it has."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from tailrace_engine.messages import Add
from tailrace_shared.errors import first_line

IDLE_SECONDS = 0.005
COMPILERS = 4


class ConstraintError(Exception):
    """Fails one request."""


class Constraint:
    """A set of tokens is an integer with a bit for each. All state follows from the tokens."""

    def __init__(self, add: Add, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._sampling, self._vocab_size = matcher, add.sampling, vocab_size
        self._start = self._seen = len(add.prompt)
        self._stops = sum(1 << token for token in add.sampling.stop_token_ids)
        marks = [token for token in add.prompt if token in add.sampling.thinking]
        self._is_thinking = bool(marks) and marks[-1] == add.sampling.thinking[0]
        # A template turns thinking off with an empty thought at the prompt's end.
        self._may_think = (
            bool(add.sampling.thinking) and add.sampling.thinking[1] not in add.prompt[-4:]
        )
        if matcher:
            self._follow(add.prompt + add.generated)

    def mask(self, tokens: list[int]) -> bytes:
        allowed = (1 << self._vocab_size) - 1
        if self._matcher:
            self._follow(tokens)
            allowed &= ~self._stops if self._is_thinking else self._grammatical(len(tokens))
        for *before, last in self._sampling.bad_words:
            if (at := len(tokens) - len(before)) >= self._start and tokens[at:] == before:
                allowed &= ~(1 << last)
        if not allowed:
            raise ConstraintError("no token can follow: the constraints exclude one another")
        return allowed.to_bytes(-(-self._vocab_size // 8), "little")

    def _grammatical(self, length: int) -> int:
        allowed = int.from_bytes(self._matcher.compute_bitmask(), "little")
        self._check()
        if self._matcher.is_stopped():
            return self._stops
        if self._matcher.is_accepting():
            allowed |= self._stops
        if self._may_think and length == self._start:
            allowed |= 1 << self._sampling.thinking[0]
        return allowed

    def _follow(self, tokens: list[int]) -> None:
        for at, token in enumerate(tokens[self._seen :], self._seen):
            if self._is_thinking:
                self._is_thinking = token != self._sampling.thinking[1]
            elif self._may_think and at == self._start and token == self._sampling.thinking[0]:
                self._is_thinking = True
            elif token not in self._sampling.stop_token_ids:
                self._matcher.consume_token(token)
        self._seen = len(tokens)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(f"the grammar failed: {self._matcher.get_error().strip()[:300]}")


class Constraints:
    """Compiles on other threads; a request joins the scheduler only once its grammar is ready."""

    def __init__(self, compile_grammar: Callable[[str], Any], vocab_size: int) -> None:
        self._compile, self._vocab_size = compile_grammar, vocab_size
        self._threads = ThreadPoolExecutor(COMPILERS)
        self.pending: dict[int, tuple[Add, Future[Constraint]]] = {}
        self.active: dict[int, Constraint] = {}

    def prepare(self, add: Add) -> None:
        self.pending[add.id] = add, self._threads.submit(self._build, add)

    def remove(self, request_id: int) -> None:
        self.active.pop(request_id, None)
        if entry := self.pending.pop(request_id, None):
            entry[1].cancel()

    def ready(self, *, idle: bool) -> Iterator[tuple[Add, str]]:
        """Each request that is compiled, with its error if it has one."""
        if idle and self.pending:
            wait([future for _, future in self.pending.values()], IDLE_SECONDS, FIRST_COMPLETED)
        for add, future in [entry for entry in self.pending.values() if entry[1].done()]:
            del self.pending[add.id]
            if error := future.exception():
                yield add, first_line(error)
            else:
                self.active[add.id] = future.result()
                yield add, ""

    def _build(self, add: Add) -> Constraint:
        grammar = add.sampling.grammar
        return Constraint(add, self._compile(grammar) if grammar else None, self._vocab_size)
