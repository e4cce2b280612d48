"""The options that every API can ask for, under vLLM's names.

These models check types. `tailrace_shared.validation` checks the ranges, since the engine does
so too. tests/test_options.py lists the other places where an option must be declared.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, StrictStr, model_validator
from pydantic.json_schema import SkipJsonSchema

from tailrace_gateway.frontend.input.body import Body, Unsupported
from tailrace_shared.errors import RequestError
from tailrace_shared.settings import MAX_LOGPROBS

MAX_PHRASE_LENGTH = 1024

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Phrase = Annotated[str, Field(min_length=1, max_length=MAX_PHRASE_LENGTH)]
TokenIds = list[Annotated[StrictInt, Field(ge=-(2**31), lt=2**31)]]
Prompt = StrictStr | TokenIds

# An API whose response is one message has no place for what these options ask for.
NOT_FOR_ONE_ANSWER: Unsupported = {
    "logprobs": (),
    "n": (1,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
}


def as_stop_list(stop: Any) -> Any:
    """One stop string may be given without a list, and an empty one means none."""
    if not isinstance(stop, str):
        return stop
    return [stop] if stop else []


class StructuredOutputs(Body):
    unsupported: ClassVar[Unsupported] = {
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
    # The field of the API's own request that asked for this, which is the one that errors name.
    origin: SkipJsonSchema[str] = "structured_outputs"
    strict: SkipJsonSchema[bool] = False  # whether a keyword that cannot be enforced is refused


class PoolingOptions(Body):
    dimensions: int | None = Field(default=None, ge=1, lt=2**31)
    use_activation: bool = True


class Options(Body):
    model: str | None = None
    n: int = Field(default=1, ge=1)
    max_tokens: Count | None = None
    min_tokens: Count = 0
    thinking_token_budget: Count | None = None
    # A sampling option that is None takes its value from the model's generation config.
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[Int32, float] = Field(default={})
    allowed_token_ids: TokenIds | None = Field(default=None, min_length=1)
    stop: Annotated[list[Phrase], BeforeValidator(as_stop_list)] = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[])
    bad_words: list[Phrase] = Field(default=[])
    logprobs: NumLogprobs | None = None
    prompt_logprobs: NumLogprobs | None = None
    echo: bool = False
    structured_outputs: StructuredOutputs | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[Int32, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None  # the end that is cut off
    priority: int = Field(default=0, ge=-(2**62), le=2**62)
    cache_salt: str = Field(default="", max_length=1024)
    return_token_ids: bool = False
    request_id: str | None = Field(default=None, max_length=256)
    stream: bool = False
    resumable: bool = False

    @model_validator(mode="after")
    def _check_resumable(self) -> Self:
        if self.resumable and not self.stream:
            raise RequestError("only a streamed request can be resumable", "resumable")
        return self
