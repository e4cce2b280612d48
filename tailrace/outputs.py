"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any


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


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token's is None.
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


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
