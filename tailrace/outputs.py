"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any

from tailrace.lora.request import LoRARequest


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass
class CompletionOutput:
    """One of a prompt's n samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token, by token id
    finish_reason: str | None
    stop_reason: str | int | None  # the stop string or stop token; None for the model's own EOS
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in the OpenAI API

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """`arrival_time` is a Unix time, and the fields that end in _ts are from `time.monotonic`.

    The properties are the Unix times that older releases of vLLM had.
    """

    arrival_time: float
    arrival_ts: float
    queued_ts: float = 0
    scheduled_ts: float = 0
    first_token_ts: float = 0
    last_token_ts: float = 0
    num_generation_tokens: int = 0

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts - self.arrival_ts

    @property
    def time_in_queue(self) -> float:
        return self.scheduled_ts - self.arrival_ts

    @property
    def first_scheduled_time(self) -> float:
        return self.arrival_time + self.time_in_queue

    @property
    def first_token_time(self) -> float:
        return self.arrival_time + self.first_token_latency

    @property
    def last_token_time(self) -> float:
        return self.arrival_time + self.last_token_ts - self.arrival_ts

    @property
    def finished_time(self) -> float:
        return self.last_token_time


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token's is None.
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics | None = None
    lora_request: LoRARequest | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    finished: bool


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]
    finished: bool


@dataclass
class ClassificationOutput:
    probs: list[float]
    label: str  # the likeliest

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ClassificationRequestOutput:
    request_id: str
    outputs: ClassificationOutput
    prompt_token_ids: list[int]
    finished: bool


@dataclass(frozen=True)
class RerankResult:
    index: int  # of the document
    relevance_score: float
    document: str
