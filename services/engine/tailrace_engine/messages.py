"""Plain data that passes between the worker and the core."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class Sampling:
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
    thinking: tuple[int, ...] = ()  # the tokens that open and close text that the grammar lets be
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each chosen one
    prompt_logprobs: int | None = None
    adapter: int = 0  # from 1

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar or self.bad_words)


@dataclass(frozen=True, slots=True)
class AddRequest:
    """Start a request, or go on with one: `generated` is treated as its own output."""

    id: int
    prompt: list[int]
    sampling: Sampling
    generated: list[int] = field(default_factory=list)
    priority: int = 0
    namespace: str = ""  # requests share cached blocks only within one
    resumed: bool = False  # it has waited its turn once, so it goes before new ones of its priority
    tenant: str = ""
    is_job: bool = False  # it yields to every request that is not


class AbortRequest(NamedTuple):
    id: int


Command = AddRequest | AbortRequest


class TokenLogprobs(NamedTuple):
    """A token's log-probability, before any temperature or penalty."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class CoreOutput(NamedTuple):
    id: int
    tokens: list[int]
    finish: FinishReason | None
    num_cached_tokens: int = 0
    scores: Sequence[TokenLogprobs] = ()
    prompt_scores: Sequence[TokenLogprobs] = ()
    num_scored: int = 0  # prompt scores that came before these
    embedding: Sequence[float] = ()
    error: str = ""  # ends the request


class StepOutput(NamedTuple):
    """What the core sends after each turn of its loop."""

    outputs: list[CoreOutput]
    running: int
    waiting: int
    kv_cache_usage: float
    started: Sequence[int] = ()  # requests that were scheduled for the first time
    preemptions: int = 0
    seconds: float = 0  # that the turn took


@dataclass(frozen=True)
class EngineInfo:
    """What the core sends once it is ready."""

    backend: str
    vocab_size: int
    max_model_len: int
    max_num_batched_tokens: int
    num_blocks: int = 0
    block_size: int = 1
    kv_bytes_per_token: int = 0
    note: str = ""


class Loop(Protocol):
    """What a core's process runs."""

    @property
    def busy(self) -> bool: ...

    def step(self, commands: Iterable[Command]) -> StepOutput: ...
