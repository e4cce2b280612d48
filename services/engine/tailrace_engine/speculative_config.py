"""The JSON of --speculative-config, under vLLM's keys."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from tailrace_shared.errors import StartupError

Method = Literal["ngram", "draft_model", "mtp"]

# vLLM has a name for the head of each family.
METHODS: dict[str, Method] = {
    "ngram": "ngram",
    "draft_model": "draft_model",
    "mtp": "mtp",
    "qwen3_next_mtp": "mtp",
    "qwen3_5_mtp": "mtp",
}
COMMON_KEYS = {"num_speculative_tokens": int, "disable_by_batch_size": int}
KEYS: dict[Method, dict[str, type]] = {
    "ngram": {**COMMON_KEYS, "prompt_lookup_max": int, "prompt_lookup_min": int},
    "mtp": {**COMMON_KEYS, "adaptive": bool},
    "draft_model": {
        **COMMON_KEYS,
        "adaptive": bool,
        "model": str,
        "revision": str,
        "quantization": str,
        "max_model_len": int,
        "kv_cache_memory_bytes": int,
        "draft_tensor_parallel_size": int,
    },
}
EXPECTED = {int: "a whole number from 1", bool: "true or false", str: "a string"}


@dataclass(frozen=True)
class SpeculativeConfig:
    num_speculative_tokens: int = 5
    prompt_lookup_max: int = 4
    prompt_lookup_min: int = 2
    disable_by_batch_size: int = 8
    method: Method = "ngram"
    adaptive: bool = True  # if not, each draft is as long as it may be
    # These describe a draft model.
    model: str = ""
    revision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    draft_tensor_parallel_size: int = 1

    @classmethod
    def parse(cls, text: str) -> "SpeculativeConfig":
        try:
            options = {
                name: value for name, value in dict(json.loads(text)).items() if value is not None
            }
        except (TypeError, ValueError):
            raise StartupError('--speculative-config takes JSON, as {"method": "ngram"}') from None
        method = take_method(options)
        for name, value in options.items():
            kind = KEYS[method].get(name)
            if kind is None:
                raise refusal(f"{name} is not supported with the method {method}")
            if type(value) is not kind or (type(value) is int and value < 1):
                raise refusal(f"{name} must be {EXPECTED[kind]}")
        config = cls(method=method, **options)
        if method == "draft_model" and not config.model:
            raise refusal("the method draft_model needs a model")
        if config.draft_tensor_parallel_size > 1:
            raise refusal("draft_tensor_parallel_size must be 1: a draft model is never split")
        return config


def take_method(options: dict[str, Any]) -> Method:
    """As in vLLM, a `model` alone is a draft model, unless it is the name of a method."""
    name = options.pop("method", None)
    model = str(options.get("model", "")).strip("[]")  # it was once "[ngram]"
    if model in METHODS:
        del options["model"]
        name = name or model
    elif model:
        name = name or "draft_model"
    if str(name) not in METHODS:
        raise refusal(f"the method must be 'ngram', 'draft_model' or 'mtp', not {name!r}")
    return METHODS[name]


def refusal(problem: str) -> StartupError:
    return StartupError(f"--speculative-config: {problem}")
