"""Parses the bodies of the OpenAI routes."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tailrace_gateway.apis.base import RequestBody
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.body import Body, Unsupported, one_of
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import (
    Count,
    NumLogprobs,
    Options,
    PoolingOptions,
    Prompt,
    StructuredOutputs,
)
from tailrace_gateway.frontend.request import Caller, FrontendRequest, WriterSpec
from tailrace_shared.errors import RequestError

API_NAME = "openai"
GUIDED_KINDS = "json", "regex", "choice", "grammar"


def as_prompt_list(prompt: Any) -> Any:
    """Put a lone prompt in a list. A list of numbers is one prompt."""
    is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_several else [prompt]


Prompts = Annotated[
    list[Prompt],
    one_of("a string, a list of strings, a list of 32-bit token ids, or a list of such lists"),
    BeforeValidator(as_prompt_list, json_schema_input_type=Prompt | list[Prompt]),
]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


# The bodies inherit the Frontend's options, so a new option is on every route with no code here.
class OpenAIBody(Options, RequestBody):
    stream_options: StreamOptions = StreamOptions()


class GenerationBody(OpenAIBody):
    unsupported: ClassVar[Unsupported] = {
        "best_of": (1,),
        "chat_template": (),
        "function_call": ("none",),
        "functions": ([],),
        "guided_whitespace_pattern": (),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "suffix": ("",),
        "use_beam_search": (False,),
    }

    response_format: ResponseFormat | None = None
    return_tokens_as_token_ids: bool = False

    async def resolve(self, frontend: Frontend, caller: Caller) -> FrontendRequest:
        settings = frontend.settings
        if "return_tokens_as_token_ids" not in self.model_fields_set:
            self.return_tokens_as_token_ids = settings.return_tokens_as_token_ids
        if settings.enable_force_include_usage:
            self.stream_options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        return self.to_request()

    def writer_spec(self) -> WriterSpec:
        final_usage = self.stream_options.include_usage
        running_usage = final_usage and self.stream_options.continuous_usage_stats
        options = {"final_usage": final_usage, "running_usage": running_usage}
        if self.return_tokens_as_token_ids:
            options["names_tokens_by_id"] = True
        return WriterSpec(API_NAME, options)

    @model_validator(mode="before")
    @classmethod
    def _accept_guided_options(cls, data: Any) -> Any:
        """Older clients of vLLM send guided_json and the like, in place of structured_outputs."""
        if not isinstance(data, dict):
            return data
        guided = {}
        for kind in GUIDED_KINDS:
            if data.get(f"guided_{kind}") is not None:
                guided[kind] = data[f"guided_{kind}"]
        if not guided:
            return data
        if data.get("structured_outputs"):
            raise RequestError(
                "give structured_outputs or a guided_ option, not both", "structured_outputs"
            )
        origin = f"guided_{min(guided)}"
        return data | {"structured_outputs": guided | {"origin": origin}}

    @model_validator(mode="after")
    def _accept_response_format(self) -> Self:
        asked = self.response_format
        if not asked or asked.type == "text":
            return self
        if self.structured_outputs not in (None, StructuredOutputs()):
            raise RequestError(
                "give response_format or structured_outputs, not both", "response_format"
            )
        if asked.type == "json_object":
            schema = {"type": "object"}
        elif asked.json_schema:
            schema = asked.json_schema.schema_
        else:
            raise RequestError("response_format needs its json_schema", "response_format")
        self.structured_outputs = StructuredOutputs(
            json=schema,
            origin="response_format",
            strict=bool(asked.json_schema and asked.json_schema.strict),
        )
        return self


class CompletionBody(GenerationBody):
    unsupported: ClassVar[Unsupported] = {**GenerationBody.unsupported, "documents": ([],)}

    prompt: Prompts

    def to_request(self) -> FrontendRequest:
        return FrontendRequest(inputs=self.prompt, options=self, writer=self.writer_spec())


class ChatBody(GenerationBody, Chat):
    max_completion_tokens: Count | None = None
    # On this route, `logprobs` is a switch and `top_logprobs` is the count.
    wants_logprobs: bool = Field(default=False, alias="logprobs")
    logprobs: NumLogprobs | None = Field(default=None, alias="top_logprobs")

    def to_request(self) -> FrontendRequest:
        return FrontendRequest(inputs=self, options=self, writer=self.writer_spec())

    @model_validator(mode="after")
    def _accept_chat_spellings(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.wants_logprobs:
            self.logprobs = self.logprobs or 0
        elif self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        else:
            self.logprobs = None
        return self


class PoolingBody(OpenAIBody, PoolingOptions):
    @model_validator(mode="after")
    def _refuse_stream_and_n(self) -> Self:
        if self.stream or self.n != 1:
            raise RequestError("stream and n do not apply to embeddings or scores")
        return self


class EmbeddingBody(PoolingBody):
    unsupported: ClassVar[Unsupported] = {"messages": ()}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    # As in vLLM, these two say how base64 holds the numbers.
    embed_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def to_request(self) -> FrontendRequest:
        options = {
            "embedding_format": self.encoding_format,
            "embed_dtype": self.embed_dtype,
            "endianness": self.endianness,
        }
        return FrontendRequest(
            inputs=self.input,
            options=self,
            pooling=self,
            writer=WriterSpec(API_NAME, options),
            task="embed",
        )
