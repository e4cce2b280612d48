"""Spreads the arguments of an `LLM` method over its prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace.lora.request import LoRARequest
from tailrace.offline_api import Prompt, option_fields
from tailrace.pooling_params import PoolingParams
from tailrace.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class PromptOptions(NamedTuple):
    fields: dict[str, Any]  # of Options
    lora_request: LoRARequest | None


def as_list(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    return [prompts] if isinstance(prompts, str | dict) else list(prompts)


def one_each(given: object, count: int, name: str) -> list[Any]:
    """Give each of `count` prompts its value of an argument that may be one value for all."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{len(given)} {name} for {count} prompts: give one, or one each")
    return list(given)


def options_of_each(
    count: int,
    sampling_params: Params,
    adapter: str | None,
    lora_request: Adapters,
    priority: Sequence[int] | None,
) -> list[PromptOptions]:
    options = []
    for params, lora, urgency in zip(
        one_each(sampling_params, count, "sampling_params"),
        one_each(lora_request, count, "lora_request"),
        one_each(priority, count, "priority"),
        strict=True,
    ):
        fields = option_fields(params, lora.lora_name if lora else adapter)
        options.append(PromptOptions(fields | {"priority": urgency}, lora))
    return options
