"""The shapes of the JSON responses, for the OpenAPI spec. Tests hold real responses to them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

Object = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: int


class Error(TypedDict):
    error: ErrorDetails


class AnthropicErrorDetails(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetails


class CachedTokens(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class Answer(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


class PromptFields(TypedDict):
    prompt_logprobs: list[Object | None] | None
    prompt_token_ids: list[int] | None


class Choice(TypedDict):
    index: int
    logprobs: Object | None
    finish_reason: FinishReason
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class CompletionChoice(Choice, PromptFields):
    text: str


class Completion(Answer):
    choices: list[CompletionChoice]


class FunctionCall(TypedDict):
    name: str
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class ChatMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(Choice):
    message: ChatMessage


class ChatCompletion(Answer, PromptFields):
    choices: list[ChatChoice]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Answer):
    data: list[Embedding]


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Ranking(Answer):
    results: list[RankedDocument]


class Score(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class Scores(Answer):
    data: list[Score]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(Answer):
    data: list[Classification]


class ResponseObject(TypedDict):
    """OpenAI's Response object, which also repeats the options of its request."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: str
    output: list[Object]
    usage: Object | None


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Object]
    stop_reason: str
    stop_sequence: str | None
    usage: Object


class TokenCount(TypedDict):
    input_tokens: int


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    parent: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Health(TypedDict):
    """With the status 503, it has the same shape."""

    status: Literal["ok", "degraded", "unavailable"]
    error: NotRequired[str | None]
    models: NotRequired[dict[str, Object]]


class Version(TypedDict):
    version: str


BY_PATH: dict[str, type] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": ChatCompletion,
    "/v1/embeddings": Embeddings,
    "/v1/responses": ResponseObject,
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
    "/rerank": Ranking,
    "/v1/rerank": Ranking,
    "/v2/rerank": Ranking,
    "/score": Scores,
    "/v1/score": Scores,
    "/classify": Classifications,
    "/tokenize": Tokenized,
    "/detokenize": Detokenized,
}
STREAMING_PATHS = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
