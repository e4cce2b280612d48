"""The honoured flags that are not simply a setting of the same name.

Each rule takes a flag's value, and returns the settings that it stands for. It returns None if that
value only tunes vLLM, and raises ValueError with advice if it cannot be honoured.
"""

import json
from collections.abc import Callable
from typing import Any

Keywords = dict[str, Any]
Rule = Callable[[Any], Keywords | None]

# These differ from `auto` only in how they read the same files.
SAME_FILE_LOADERS = (
    "fastsafetensors",
    "gguf",
    "hf",
    "instanttensor",
    "runai_streamer",
    "safetensors",
)
ATTENTION_BACKENDS = "TRITON_ATTN", "FLASH_ATTN", "FLASHINFER", "CUDNN"


def as_object(value: Any) -> dict[str, Any]:
    parsed = json.loads(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise ValueError("It takes a JSON object.")
    return parsed


def by_value(meanings: dict[str, Keywords | None]) -> Rule:
    def rule(value: Any) -> Keywords | None:
        if str(value) not in meanings:
            raise ValueError(f"Use one of {', '.join(meanings)}.")
        return meanings[str(value)]

    return rule


def renamed(name: str) -> Rule:
    return lambda value: {name: value}


def speculative_number(key: str) -> Rule:
    return lambda value: {"speculative_config": {key: int(value)}}


def speculative_method(value: Any) -> Keywords:
    return {"speculative_config": {"method": str(value).strip("[]")}}  # It was once "[ngram]".


def speculative_model(value: Any) -> Keywords:
    if str(value).strip("[]") == "ngram":
        return speculative_method(value)
    return {"speculative_config": {"model": str(value)}}


def attention_backend(value: Any) -> Keywords | None:
    name = str(getattr(value, "name", value)).upper()
    return {"attention_backend": name} if name in ATTENTION_BACKENDS else None


def structured_outputs_config(value: Any) -> Keywords | None:
    config = as_object(value)
    for key in config.keys() - {"backend", "reasoning_parser"}:
        if config[key]:
            raise ValueError(f"Leave out its {key}.")
    parser = config.get("reasoning_parser")
    return {"reasoning_parser": parser} if parser else None


def hf_token(value: Any) -> Keywords:
    """True means the token of the hub's login, which is the default."""
    return {} if isinstance(value, bool) else {"hf_token": value}


POOLING = {"runner": "pooling"}
QUIET = {"log_requests": False}
RULES: dict[str, Rule] = {
    "attention_backend": attention_backend,
    "attention_config": lambda value: attention_backend(as_object(value).get("backend")),
    "convert": by_value({"auto": {}, "none": {}, "embed": POOLING}),
    "device": by_value({"auto": {}, "cpu": {"backend": "cpu"}, "cuda": {"backend": "triton"}}),
    "device_memory_utilization": renamed("gpu_memory_utilization"),
    "disable_log_requests": lambda value: {"log_requests": not value},
    "disable_log_stats": lambda value: {"log_stats": not value},
    "disable_uvicorn_access_log": lambda value: {"log_requests": not value},
    "enable_log_requests": renamed("log_requests"),
    "h11_max_incomplete_event_size": renamed("max_header_bytes"),
    "hf_token": hf_token,
    "kv_offloading_size": lambda value: {"kv_store_host_bytes": int(float(value) * 2**30)},
    "load_format": by_value(
        {"auto": {"load_format": "auto"}, "dummy": {"load_format": "dummy"}}
        | dict.fromkeys(SAME_FILE_LOADERS)
    ),
    "log_level": lambda value: {"log_level": str(value).lower()},
    "max_num_active_seqs": renamed("max_num_seqs"),
    "max_num_scheduled_tokens": renamed("max_num_batched_tokens"),
    "ngram_prompt_lookup_max": speculative_number("prompt_lookup_max"),
    "ngram_prompt_lookup_min": speculative_number("prompt_lookup_min"),
    "num_speculative_tokens": speculative_number("num_speculative_tokens"),
    "rope_scaling": lambda value: {"hf_overrides": {"rope_scaling": as_object(value)}},
    "rope_theta": lambda value: {"hf_overrides": {"rope_theta": float(value)}},
    "spec_method": speculative_method,
    "spec_model": speculative_model,
    "spec_tokens": speculative_number("num_speculative_tokens"),
    "speculative_model": speculative_model,
    "structured_outputs_config": structured_outputs_config,
    "task": by_value(
        {"auto": {}, "generate": {"runner": "generate"}}
        | {"embed": POOLING, "embedding": POOLING, "classify": None, "score": None}
    ),
    "uvicorn_log_level": by_value(
        {"trace": {}, "debug": {}, "info": {}, "warning": QUIET, "error": QUIET, "critical": QUIET}
    ),
}
