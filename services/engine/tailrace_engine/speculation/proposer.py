"""What the engine's loop knows of a proposer."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tailrace_engine.scheduler.request import Request
from tailrace_engine.speculative_config import SpeculativeConfig


class Proposer(Protocol):
    """A draft decides only how many tokens a step gives, and never which."""

    @property
    def config(self) -> SpeculativeConfig: ...

    def propose(self, limits: Mapping[Request, int]) -> Mapping[Request, list[int]]:
        """Guess what follows the tokens of some requests. No step may be in flight.

        `limits` has every running request, with the most tokens that its draft may have.
        """


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of leading tokens on which the two agree."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
