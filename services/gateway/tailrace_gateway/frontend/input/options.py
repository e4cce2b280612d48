"""What a caller may ask for. These models check types; `check_request` checks the ranges."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    StrictInt,
    StrictStr,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from tailrace_shared.errors import RequestError
from tailrace_shared.settings import MAX_LOGPROBS

MAX_STOP_LENGTH = 1024

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Phrase = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
TokenIds = list[Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]]
Prompt = StrictStr | TokenIds


def one_of(forms: str) -> WrapValidator:
    """Replaces a union's error for each of its members with one that lists them."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {forms}") from None

    return WrapValidator(validate)


def stop_at_first_error(schema: Any) -> None:
    """Pydantic would make an error for each of a million bad items, and only one is shown."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for key, each in schema.items():
            if key not in ("default", "metadata"):
                stop_at_first_error(each)
    elif isinstance(schema, list | tuple):
        for each in schema:
            stop_at_first_error(each)


class Body(BaseModel):
    """Unknown fields are ignored, null means absent, and known ones that we lack are refused."""

    # Each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {name: value for name, value in data.items() if value is not None}
        for name in sorted(cls.unsupported.keys() & data.keys()):
            value = data[name]
            # With the type, since logprobs of 0 asks for something and False does not.
            if not any(
                value == idle and type(value) is type(idle) for idle in cls.unsupported[name]
            ):
                raise RequestError(f"{name} is not supported", name)
        return data

    @classmethod
    def parse(cls, data: object) -> Self:
        if not isinstance(data, dict):
            raise RequestError("the request must be a JSON object")
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_input=False, include_url=False)[0]
            place, message = error["loc"], error["msg"].removeprefix("Value error, ")
            path = ".".join(map(str, place))
            raise RequestError(f"{path}: {message}", str(place[0]) if place else None) from None


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class StructuredOutputs(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    schema_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    grammar: str | None = None
    disable_any_whitespace: bool = False
    origin: SkipJsonSchema[str] = "structured_outputs"  # the field that errors name


class Options(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
        "guided_whitespace_pattern": (),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "return_tokens_as_token_ids": (False,),
        "suffix": ("",),
        "use_beam_search": (False,),
    }
    embeds: ClassVar[bool] = False
    fills_context: ClassVar[bool] = False  # when max_tokens is absent, even for a completion

    model: str | None = None
    n: int = Field(1, ge=1)
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[Int32, float] = {}
    allowed_token_ids: TokenIds | None = Field(None, min_length=1)
    stop: Annotated[
        list[Phrase],
        BeforeValidator(lambda stop: ([stop] if stop else []) if isinstance(stop, str) else stop),
    ] = []
    stop_token_ids: TokenIds = []
    bad_words: list[Phrase] = []
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    echo: bool = False
    structured_outputs: StructuredOutputs | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[Int32, Field(ge=-1)] | None = None
    priority: int = Field(0, ge=-(2**62), le=2**62)
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False
    request_id: str | None = Field(None, max_length=256)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    resumable: bool = False

    @model_validator(mode="after")
    def _only_streams_resume(self) -> Self:
        if self.resumable and not self.stream:
            raise RequestError("only a streamed request can be resumable", "resumable")
        return self


class EmbeddingOptions(Options):
    embeds: ClassVar[bool] = True

    encoding_format: Literal["float", "base64"] = "float"

    @model_validator(mode="after")
    def _once_and_whole(self) -> Self:
        if self.stream or self.n != 1:
            raise RequestError("stream and n do not apply to embeddings")
        return self
