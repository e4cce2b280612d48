"""The bodies of the OpenAI routes."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import (
    Body,
    Count,
    EmbeddingOptions,
    Options,
    Prompt,
    StructuredOutputs,
    TokenIds,
    TopCount,
    one_of,
)
from tailrace_shared.errors import RequestError

OLDER_NAMES = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Options):
    response_format: ResponseFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_older_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        older = {
            kind: data[name] for name, kind in OLDER_NAMES.items() if data.get(name) is not None
        }
        if older and data.get("structured_outputs"):
            raise RequestError(
                "give structured_outputs or a guided_ option, not both", "structured_outputs"
            )
        return (
            data | {"structured_outputs": older | {"origin": f"guided_{min(older)}"}}
            if older
            else data
        )

    @model_validator(mode="after")
    def _fold_in_response_format(self) -> Self:
        if not (asked := self.response_format) or asked.type == "text":
            return self
        if self.structured_outputs not in (None, StructuredOutputs()):
            raise RequestError(
                "give response_format or structured_outputs, not both", "response_format"
            )
        if asked.type == "json_schema" and not asked.json_schema:
            raise RequestError("response_format needs its json_schema", "response_format")
        schema = (
            asked.json_schema.schema_
            if asked.type == "json_schema" and asked.json_schema
            else {"type": "object"}
        )
        self.structured_outputs = StructuredOutputs.parse(
            {"json": schema, "origin": "response_format"}
        )
        return self


def as_prompts(prompt: Any) -> Any:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if several else [prompt]


Prompts = Annotated[
    list[Prompt],
    one_of("a string, a list of strings, a list of 32-bit token ids, or a list of such lists"),
    BeforeValidator(as_prompts, json_schema_input_type=Prompt | list[Prompt]),
]


class CompletionBody(GenerationBody):
    prompt: Prompts

    def source(self) -> Sequence[Prompt]:
        return self.prompt


class ChatBody(GenerationBody, Chat):
    max_completion_tokens: Count | None = None
    wants_logprobs: bool = Field(False, alias="logprobs")
    logprobs: TopCount | None = Field(None, alias="top_logprobs")

    @model_validator(mode="after")
    def _to_the_common_names(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.logprobs and not self.wants_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        self.logprobs = (self.logprobs or 0) if self.wants_logprobs else None
        return self

    def source(self) -> Chat:
        return self


class EmbeddingBody(EmbeddingOptions):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"dimensions": (), "messages": ()}

    input: Prompts

    def source(self) -> Sequence[Prompt]:
        return self.input


class TokenizeBody(Body):
    """With `messages` in place of `prompt`, it takes a chat's fields."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


BODIES: dict[str, type[CompletionBody | ChatBody | EmbeddingBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/embeddings": EmbeddingBody,
}


def parse_json(raw: bytes) -> Any:
    try:
        return orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the request is not valid JSON: {error}") from None
