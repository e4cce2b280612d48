"""What the scheduler tells a runner, and what a runner must do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from tailrace_engine.messages import Sampling

Logits = TypeVar("Logits")
Tokens = list[list[int]]  # for each chunk, one token for each of its logits


class Admission(NamedTuple):
    """A request takes over a row of device state."""

    row: int
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: Sampling


class Blocks(NamedTuple):
    """New entries of a row's block table, from index `first` on."""

    row: int
    first: int
    ids: list[int]


class Chunk(NamedTuple):
    """Compute `size` of a row's tokens, and logits for the last `num_logits` of them."""

    row: int
    start: int
    size: int
    num_logits: int


@dataclass(slots=True)
class StepPlan:
    admissions: list[Admission] = field(default_factory=list)
    blocks: list[Blocks] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)


class Runner(Protocol[Logits]):
    def forward(self, plan: StepPlan) -> Logits: ...

    def sample(self, plan: StepPlan, logits: Logits) -> Callable[[], Tokens]:
        """Draw tokens and append them to their rows. Only the returned function waits for them."""
