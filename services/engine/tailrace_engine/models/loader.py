"""Loads a checkpoint as a model. The config is checked before any weights are downloaded."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading import custom_code
from tailrace_engine.loading.adapters import Adapters, check_no_bundled_adapter
from tailrace_engine.loading.config_keys import check_keys, ignored_keys
from tailrace_engine.loading.context_length import context_length, stray_window
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.weights import Weights
from tailrace_engine.models.base import Model
from tailrace_engine.models.registry import FAMILIES, family_of, is_known_architecture
from tailrace_kernels.ops import Ops
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

AUTO_CLASS = "AutoModelForCausalLM"


def load_model(
    checkpoint: Checkpoint,
    ops: Ops[Any],
    dtype: torch.dtype | None = None,
    max_model_len: int | None = None,
    *,
    shard: Shard | None = None,
    adapters: Sequence[str] = (),
    bits: int | None = None,
) -> Model:
    """Load one rank's share of a model, or raise a StartupError that names what is at fault.

    `adapters` are folders or hub names, which requests then choose by number, from 1.
    `bits` quantizes the model's matrices, but not the adapters'.
    """
    shard = shard or Shard()
    config = checked_config(checkpoint, max_model_len, shard)
    check_no_bundled_adapter(checkpoint, served=adapters)
    lora_adapters = Adapters(adapters)
    weights = Weights(checkpoint.weight_files(), dtype)
    loader = LayerLoader(ops, weights, shard, lora_adapters, bits, show_progress=True)
    family = family_of(config.model_type)
    model = family(config, loader, context_length(config, max_model_len))
    weights.check_all_read()
    lora_adapters.check_all_taken()
    if shard.rank == 0:
        warn_of_config(checkpoint, config)
        weights.warn()
        lora_adapters.warn()
    return model


def checked_config(checkpoint: Checkpoint, max_model_len: int | None, shard: Shard) -> Any:
    """Return `load_config`'s result, if its family can run it at this length and on these ranks."""
    config = load_config(checkpoint)
    family_of(config.model_type).check_config(config)
    num_heads = config.num_attention_heads
    shard.check(num_heads, getattr(config, "num_key_value_heads", num_heads))
    context_length(config, max_model_len)  # refuses one that is too long
    return config


def load_config(checkpoint: Checkpoint) -> Any:
    """Return Transformers' config for a checkpoint, if it is a plain model of a known family."""
    raw = raw_config(checkpoint)
    check_architecture(raw)
    check_no_custom_code(raw, trust_remote_code=checkpoint.trust_remote_code)
    check_not_quantized(raw)
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # config validators raise classes of their own
        one_line = " ".join(str(error).split())
        raise StartupError(f"config.json is not valid: {one_line}") from error
    check_keys(raw, config, family_of(config.model_type).config_keys)
    return config


def raw_config(checkpoint: Checkpoint) -> dict[str, Any]:
    raw = read_json(checkpoint.folder / "config.json")
    if "configuration_files" in raw:  # it lists other configs, for certain releases of Transformers
        try:
            raw, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot read configuration_files: {first_line(error)}") from error
    return raw


def architectures(raw: dict[str, Any]) -> list[str]:
    names = raw.get("architectures") or []
    if not isinstance(names, list):
        names = [names]
    return [str(name) for name in names]


def check_architecture(raw: dict[str, Any]) -> None:
    model_type = str(raw.get("model_type"))
    names = architectures(raw)
    is_causal_lm = any(is_known_architecture(name) or name.endswith("CausalLM") for name in names)
    if model_type not in FAMILIES or (names and not is_causal_lm):
        raise StartupError(
            f"the architecture {names[0] if names else model_type} is not supported: "
            f"use a causal language model of type {', '.join(FAMILIES)}, or a "
            "sentence-transformers model"
        )


def check_no_custom_code(raw: dict[str, Any], *, trust_remote_code: bool) -> None:
    """A copy of Transformers' own code is allowed, unless Transformers would run that copy."""
    model_type = raw["model_type"]
    for reference in custom_code.references(raw, AUTO_CLASS):
        if trust_remote_code or not custom_code.is_copy_of_transformers(reference, model_type):
            raise StartupError(
                f"auto_map in config.json names custom code ({reference}), which Tailrace cannot "
                f"run: remove auto_map only if the model is a plain {model_type}"
            )


def check_not_quantized(raw: dict[str, Any]) -> None:
    quantization = raw.get("quantization_config")
    if not quantization:
        return
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    raise StartupError(
        f"the checkpoint is quantized ({method}): "
        "use the model's float32, float16 or bfloat16 release"
    )


def warn_of_config(checkpoint: Checkpoint, config: Any) -> None:
    raw = raw_config(checkpoint)
    custom_code.warn_not_run(custom_code.references(raw, AUTO_CLASS))
    custom_code.warn_of_custom_generate(checkpoint)
    ignored = ignored_keys(raw, config, family_of(config.model_type).config_keys)
    for name in architectures(raw):
        if not is_known_architecture(name):
            ignored.append(f"the architecture {name}")
    if ignored:
        log.warning(
            "config.json has %s, which Tailrace ignores, as Transformers' %s model does.",
            ", ".join(ignored),
            config.model_type,
        )
    window = stray_window(config)
    if window:
        log.warning(
            "The context is at most %d tokens, because config.json has a sliding_window that a %s "
            "model does not have. Remove the key to attend to the whole context.",
            window,
            config.model_type,
        )
