"""Compiles and follows grammars with llguidance."""

import threading
from collections.abc import Callable
from typing import Any

from tailrace_engine.structured.masks import ConstraintError
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import first_line

# llguidance's default limits refuse a rule of 2,000 alternatives, or an enum as large as a request
# may be. Its limit on the items of one mask stays, to end a grammar whose masks keep slowing.
MAX_ITEMS_IN_ROW = 50_000
STEP_LEXER_FUEL = 4_000_000


class GrammarMatcher:
    def __init__(self, matcher: Any, consume_without_gil: Callable[[Any, int], None]) -> None:
        self._matcher = matcher
        self._consume_without_gil = consume_without_gil
        self._check()

    def consume(self, token: int, *, may_be_slow: bool) -> None:
        if may_be_slow:
            self._consume_without_gil(self._matcher, token)
        else:
            self._matcher.consume_token(token)
        self._check()

    def allowed(self) -> tuple[int, bool]:
        bitmask = self._matcher.compute_bitmask()
        self._check()
        if self._matcher.is_stopped():
            return 0, True
        return int.from_bytes(bitmask, "little"), self._matcher.is_accepting()

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy(), self._consume_without_gil)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(f"the grammar failed: {self._matcher.get_error().strip()[:300]}")


class GrammarCompiler:
    """It loads its tokenizer at start-up, because that holds the GIL and would stall streams."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._problem = ""
        self._per_thread = threading.local()
        try:
            import llguidance.hf  # a host that only times kernels need not have it

            self._llguidance = llguidance
            self._limits = llguidance.LLParserLimits(
                max_items_in_row=MAX_ITEMS_IN_ROW, step_lexer_fuel=STEP_LEXER_FUEL
            )
            tokenizer = checkpoint.load_tokenizer()
            self._tokenizer = llguidance.hf.from_tokenizer(
                tokenizer, max(vocab_size, len(tokenizer))
            )
        except Exception as error:  # everything but grammars still works
            self._problem = f"this engine cannot use grammars: {first_line(error)}"

    def __call__(self, grammar: str) -> GrammarMatcher:
        if self._problem:
            raise ValueError(self._problem)
        return GrammarMatcher(self._compile(grammar), self._consume_without_gil)

    def _compile(self, grammar: str) -> Any:
        return self._llguidance.LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=self._limits
        )

    def _consume_without_gil(self, matcher: Any, token: int) -> None:
        """One token can take seconds, and llguidance releases the GIL only for a batch of two.

        So the batch gets a filler: the matcher of an empty grammar. The executor's thread
        inherits this one's priority.
        """
        own = self._per_thread
        if not hasattr(own, "executor"):
            own.executor = self._llguidance.LLExecutor(1)
            own.filler = self._compile("")
        own.executor.consume_token_par([(matcher, token), (own.filler, token)])
