"""The bodies of /v1/completions and /v1/chat/completions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from tailrace_gateway.frontend.options import MAX_PROMPTS, Chat, Options, Prompt, one_of
from tailrace_shared.errors import RequestError

MAX_BODY_BYTES = 32 << 20


class GenerationBody(Options):
    @abstractmethod
    def source(self) -> Chat | Sequence[Prompt]: ...


def as_prompts(prompt: Any) -> Any:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if several else [prompt]


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[Prompt],
        one_of("a string, a list of strings, a list of 32-bit token ids, or a list of such lists"),
        Field(max_length=MAX_PROMPTS),
        BeforeValidator(as_prompts),
    ]

    def source(self) -> Sequence[Prompt]:
        return self.prompt


class ChatBody(GenerationBody, Chat):
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)

    @model_validator(mode="after")
    def _prefer_the_newer_name(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def source(self) -> Chat:
        return self


BODIES: dict[str, type[GenerationBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
}


def parse_json(raw: bytes) -> Any:
    try:
        return orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the request is not valid JSON: {error}") from None
