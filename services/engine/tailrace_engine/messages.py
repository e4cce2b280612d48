"""Plain data that passes between the worker and the core."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Finish = Literal["stop", "length"]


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


@dataclass(frozen=True, slots=True)
class Add:
    """Start a request, or go on with one: `generated` is treated as its own output."""

    id: int
    prompt: list[int]
    sampling: Sampling
    generated: list[int] = field(default_factory=list)
    priority: int = 0
    namespace: str = ""  # requests share cached blocks only within one
    resumed: bool = False  # it has waited its turn once, so it goes before new ones of its priority


class Abort(NamedTuple):
    id: int


Command = Add | Abort


class Output(NamedTuple):
    id: int
    tokens: list[int]
    finish: Finish | None
    num_cached_tokens: int


class Report(NamedTuple):
    """What the core sends after each turn of its loop."""

    outputs: list[Output]
    running: int
    waiting: int
    kv_cache_usage: float


@dataclass(frozen=True)
class Capacity:
    """What the core sends once it is ready."""

    backend: str
    vocab_size: int
    max_model_len: int
    max_num_batched_tokens: int
    num_blocks: int
    block_size: int
    kv_bytes_per_token: int
    note: str = ""
