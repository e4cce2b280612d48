"""Reads an adapter_config.json as PEFT reads it."""

import math
import re
from typing import Any

from tailrace_shared.errors import StartupError

APPLIED = {
    "alpha_pattern",
    "exclude_modules",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "peft_type",
    "r",
    "rank_pattern",
    "target_modules",
    "use_rslora",
}
# These concern training or initialization, or take effect only through tensors that are refused.
HARMLESS = {
    "astra_config",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "modules_to_save",
    "monteclora_config",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "task_type",
    "use_qalora",
    "velora_config",
}
# These values of init_lora_weights leave the base weights alone. Others, such as PiSSA, OLoRA,
# CorDA and LoftQ, rewrite them.
PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# PEFT has a default for each model type. This is their union for the families that are served.
DEFAULT_TARGETS = ["q_proj", "v_proj", "c_attn"]


class LoraConfig:
    """Its methods take a module's full name, such as model.layers.0.self_attn.q_proj."""

    def __init__(self, source: str, values: dict[str, Any]) -> None:
        self._values = values
        if values.get("peft_type") != "LORA":
            raise unsupported(source, f"peft_type {values.get('peft_type')}")
        initialization = values.get("init_lora_weights", True)
        if str(initialization).lower() not in PLAIN_INITIALIZATIONS:
            raise StartupError(
                f"the adapter {source} has init_lora_weights {initialization!r}, so it may need "
                "changed base weights: convert it to a plain LoRA with PEFT, or merge it into the "
                "model"
            )
        self.is_randomly_initialized = not initialization
        # An unknown flag, list or object turns on a variant of LoRA. A number or a string only
        # tunes a variant, so it is ignored with a warning.
        unknown = [key for key in values if key not in APPLIED | HARMLESS and values[key]]
        for key in unknown:
            if isinstance(values[key], bool | list | dict):
                raise unsupported(source, key)
        self.ignored_keys = [key for key in unknown if not key.endswith("_version")]

    def rank(self, module: str) -> int:
        return int(self._for_module("rank_pattern", module, self._values.get("r", 8)))

    def scaling(self, module: str) -> float:
        alpha = self._for_module("alpha_pattern", module, self._values.get("lora_alpha", 8))
        rank = self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank))

    def targets(self, module: str) -> bool:
        """Whether PEFT would put an update on this module."""
        if selects(self._values.get("exclude_modules") or [], module):
            return False
        targets = self._values.get("target_modules") or DEFAULT_TARGETS
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or selects(targets, module)
        if module in targets:
            return True
        return selects(targets, module) and self._in_chosen_layer(module)

    def _for_module(self, key: str, module: str, default: Any) -> Any:
        """Return the value of the first pattern under `key` that matches the module."""
        for pattern, value in (self._values.get(key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default

    def _in_chosen_layer(self, module: str) -> bool:
        chosen = as_list(self._values.get("layers_to_transform"))
        if not chosen:
            return True
        # With no pattern, PEFT takes any list of layers that is not at the top of the model.
        for stack in as_list(self._values.get("layers_pattern") or r"[^.]*\.[^.]*"):
            match = re.search(rf"(^|\.){stack}\.(?P<layer>\d+)\.", module)
            if match:
                return int(match["layer"]) in chosen
        return False


def selects(selection: str | list[str], module: str) -> bool:
    """A string is a regular expression for the whole name. A list holds the ends of names."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, module))
    return any(f".{module}".endswith(f".{ending}") for ending in selection)


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def unsupported(source: str, what: str) -> StartupError:
    return StartupError(
        f"the adapter {source} uses {what}: only plain LoRA on the attention and MLP matrices is "
        "supported; merge it into the model instead"
    )
