"""What the scheduler tells a runner, and what a runner must do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from tailrace_engine.messages import Sampling, TokenLogprobs

Logits = TypeVar("Logits")
Masks = Mapping[int, bytes]  # by row: a bit for each token id, lowest first, set if it may be drawn


class NewRequest(NamedTuple):
    """A request takes over a row of device state."""

    row: int
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: Sampling


class BlockTableUpdate(NamedTuple):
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


class DraftTokens(NamedTuple):
    """Guesses at a row's tokens from position `start` on."""

    row: int
    start: int
    token_ids: list[int]


class SamplerOutput(NamedTuple):
    """A chunk's result: one token for each of its logits."""

    tokens: list[int]
    scores: Sequence[TokenLogprobs] = ()
    prompt_scores: Sequence[TokenLogprobs] = ()


@dataclass(slots=True)
class StepPlan:
    new_requests: list[NewRequest] = field(default_factory=list)
    blocks: list[BlockTableUpdate] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    drafts: list[DraftTokens] = field(default_factory=list)
    # By row: the positions of its chunk whose logits score the prompt's next token.
    scored: dict[int, range] = field(default_factory=dict)


class Runner(Protocol[Logits]):
    def forward(self, plan: StepPlan) -> Logits: ...

    def sample(
        self, plan: StepPlan, logits: Logits, masks: Masks
    ) -> Callable[[], list[SamplerOutput]]:
        """Draw tokens and append them to their rows. Only the returned function waits for them."""
