"""The options of the `LLM` class. Each field means what the HTTP option of that name does."""

import copy
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, Self


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # the whole answer so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # the whole answer, once


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Set at most one of json, json_object, regex, choice and grammar."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    max_tokens: int | None = 16  # None allows the rest of the context.
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    # HTTP has no such options.
    detokenize: bool = True  # With False, the outputs have token ids and no text.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    skip_reading_prefix_cache: bool | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """A field that is None gets its default, apart from max_tokens."""
        kept = {name for name, value in fields.items() if value is not None or name == "max_tokens"}
        return cls(**{name: fields[name] for name in kept})

    def clone(self) -> Self:
        return copy.deepcopy(self)
