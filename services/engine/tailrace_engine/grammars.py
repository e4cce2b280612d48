"""Compiles grammars with llguidance."""

from typing import Any

from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import first_line


class GrammarCompiler:
    """Loads its tokenizer at start-up: that holds the interpreter, and would stall streams."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._problem = ""
        try:
            import llguidance.hf  # a host that only times kernels need not have it

            self._matcher = llguidance.LLMatcher
            tokenizer = checkpoint.load_tokenizer()
            self._tokenizer = llguidance.hf.from_tokenizer(
                tokenizer, max(vocab_size, len(tokenizer))
            )
        except Exception as error:  # all else works without it
            self._problem = f"this engine cannot use grammars: {first_line(error)}"

    def __call__(self, grammar: str) -> Any:
        if self._problem:
            raise ValueError(self._problem)
        matcher = self._matcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first is the costly one
        return matcher
