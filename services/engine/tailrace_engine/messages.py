"""Plain data that passes between the worker and the core."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """The `SamplingParams` proto as plain data, field for field, and the request's adapter."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop_token_ids: frozenset[int] = frozenset()
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    grammar: str = ""  # in llguidance's form
    # The two tokens that open and close reasoning text, which the grammar does not constrain.
    thinking: tuple[int, ...] = ()
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each chosen one
    prompt_logprobs: int | None = None
    adapter: int = 0  # the LoRA adapters are numbered from 1, and 0 is none

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar or self.bad_words)


class Pooling(NamedTuple):
    """The `PoolingParams` proto as plain data."""

    token_type_ids: Sequence[int] = ()
    dimensions: int = 0
    skips_activation: bool = False


PLAIN_POOLING = Pooling()


@dataclass(frozen=True, slots=True)
class Image:
    """The `Image` proto as plain data."""

    data: bytes = field(repr=False)
    resizes: Sequence[tuple[int, int]]
    digest: bytes
    spans: Sequence[range]
    columns: int = 0

    @property
    def start(self) -> int:
        return self.spans[0].start

    @property
    def stop(self) -> int:
        return self.spans[-1].stop

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.spans))


@dataclass(frozen=True, slots=True)
class AddRequest:
    """Start a request. If it comes with `generated` tokens, the core goes on after them."""

    id: int
    prompt: list[int]
    sampling: Sampling
    generated: list[int] = field(default_factory=list)
    priority: int = 0
    namespace: str = ""  # requests share cached blocks only within a namespace
    resumed: bool = False  # it has queued once already, so it goes before new ones of its priority
    tenant: str = ""
    is_job: bool = False  # a job is served after every interactive request
    pooling: Pooling = PLAIN_POOLING
    images: Sequence[Image] = ()


class AbortRequest(NamedTuple):
    id: int


class SetAdapter(NamedTuple):
    """Load an adapter under a new number. With no `source`, unload one that no request uses."""

    number: int
    source: str | None


class AdapterResult(NamedTuple):
    number: int
    error: str  # empty if the SetAdapter took effect


class Drain(NamedTuple):
    """The engine is stopping: drop every request, and save what the KV store lacks."""


Command = AddRequest | AbortRequest | SetAdapter | Drain


class TokenLogprobs(NamedTuple):
    """A token's log-probability, before any temperature or penalty."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class CoreOutput(NamedTuple):
    """What one step gave one request."""

    id: int
    tokens: list[int]
    finish_reason: FinishReason | None
    num_cached_tokens: int = 0
    logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs: Sequence[TokenLogprobs] = ()
    prompt_logprobs_start: int = 0  # how many of them earlier outputs held
    embedding: Sequence[float] = ()
    error: str = ""  # if it is set, the request has failed


class StepOutput(NamedTuple):
    """What the core sends after each step."""

    outputs: list[CoreOutput]
    running: int
    waiting: int
    kv_cache_usage: float
    started: Sequence[int] = ()  # requests that were scheduled for the first time
    preemptions: int = 0
    seconds: float = 0  # that the step took
    adapter_results: Sequence[AdapterResult] = ()
    counts: Mapping[str, int] = {}  # what to add to each of the worker's `CORE_COUNTERS`
    is_drained: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Its outputs are pickled as columns, since each named tuple would cost a Python call."""
        columns = list(zip(*self.outputs, strict=True))
        return step_output_from_columns, (columns, *self[1:])


def step_output_from_columns(columns: list[Any], *others: Any) -> StepOutput:
    return StepOutput(list(map(CoreOutput._make, zip(*columns, strict=True))), *others)


@dataclass(frozen=True)
class EngineInfo:
    """What the core sends once it is ready."""

    backend: str
    vocab_size: int
    max_model_len: int
    max_num_batched_tokens: int
    kv_cache_bytes: int = 0
    kv_bytes_per_token: int = 0  # while the token is inside every layer's window
    state_bytes: int = 0  # the part of `kv_cache_bytes` for running requests' recurrent states
    num_blocks: int = 0
    note: str = ""  # for the user, at start-up
    labels: Sequence[str] = ()  # a classifier's
    embedding_size: int = 0
    reads_images: bool = False


class Loop(Protocol):
    """What a core's process runs. While it is not busy, the process waits for a command."""

    @property
    def busy(self) -> bool: ...

    def step(self, commands: Iterable[Command]) -> StepOutput: ...
