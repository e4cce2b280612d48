"""The plain data that the scheduler gives a runner, and what the runner gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from tailrace_engine.kv_cache.copies import BlockData, Copy
from tailrace_engine.messages import Image, Sampling, TokenLogprobs

Logits = TypeVar("Logits")
# By row, a mask for each of its first draws: a bit for each token id, lowest first, set if allowed.
Masks = Mapping[int, Sequence[bytes]]
Features = Any  # a float32 array on the host, with a row for each token of an image


class NewRequest(NamedTuple):
    """A request takes over a row of the runner's state, whatever that row held before."""

    row: int
    token_ids: list[int]
    num_prompt_tokens: int
    sampling: Sampling
    image_grids: Sequence["ImageGrid"] = ()


class ImageGrid(NamedTuple):
    """A span of an image, whose tokens form rows of `columns` if the model has mRoPE."""

    span: range
    columns: int


class ImageFeatures(NamedTuple):
    """What takes the place of a row's tokens from position `start` on, all within its chunk."""

    row: int
    start: int
    features: Features


class BlockTableUpdate(NamedTuple):
    """New entries of a row's block table in one group of layers, from index `first` on."""

    row: int
    group: int
    first: int
    ids: list[int]


class Chunk(NamedTuple):
    """Compute `size` of a row's tokens, and sample after each of the last `num_logits` of them."""

    row: int
    start: int
    size: int
    num_logits: int


class DraftTokens(NamedTuple):
    """Guesses at a row's tokens from position `start` on. They do not change its state."""

    row: int
    start: int
    token_ids: list[int]


class KnownTokens(NamedTuple):
    """A row's tokens from position `start` on, which another model has sampled."""

    row: int
    start: int
    token_ids: list[int]


class Place(NamedTuple):
    row: int
    position: int


class Guess(NamedTuple):
    token: int
    probability: float  # by the drafter's own logits


class SamplerOutput(NamedTuple):
    """A step's result. Log-probabilities are by row, for the requests that want them."""

    tokens: list[list[int]]  # for each chunk, `num_logits` of them
    logprobs: Mapping[int, Sequence[TokenLogprobs]]
    prompt_logprobs: Mapping[int, Sequence[TokenLogprobs]]
    saved: Sequence[BlockData] = ()  # for each block of the plan's saves


@dataclass(slots=True)
class StepPlan:
    """A row has at most one chunk, and no entry of a block table is written twice.

    A plan may have copies and no chunks.
    """

    new_requests: list[NewRequest] = field(default_factory=list)
    block_updates: list[BlockTableUpdate] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    drafts: list[DraftTokens] = field(default_factory=list)
    known_tokens: list[KnownTokens] = field(default_factory=list)
    image_features: list[ImageFeatures] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)  # made in order, before the chunks
    # By row: the positions whose logits give the log-probability of the next prompt token.
    prompt_logprobs: dict[int, range] = field(default_factory=dict)


class Runner(Protocol[Logits]):
    """Each `forward` is followed by one `sample`. Neither waits for the device."""

    def forward(self, plan: StepPlan) -> Logits: ...

    def sample(self, plan: StepPlan, logits: Logits, masks: Masks) -> Callable[[], SamplerOutput]:
        """Sample tokens and append them to their rows, where the next step finds them.

        The returned function waits for the device, and gives the step's result.
        """

    def set_adapter(self, number: int, source: str | None) -> None:
        """Load or unload an adapter between steps. After a StartupError, nothing has changed."""


class Encoding(Protocol):
    """One image on its way through the vision tower."""

    def advance(self, num_tokens: int, *, may_wait: bool) -> Features | None:
        """Work as long as a step of so many tokens would, and return the features if that ends it.

        With `may_wait`, it waits a moment if the file is still being decoded. It raises ValueError
        if the image cannot be encoded.
        """

    def cancel(self) -> None: ...


Encoder = Callable[[Image], Encoding]
