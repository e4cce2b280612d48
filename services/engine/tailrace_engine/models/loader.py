"""From a checkpoint to a packed model. Whatever can be refused is refused before the download."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading import identity
from tailrace_engine.loading.adapters import Adapters
from tailrace_engine.loading.config_keys import check_keys, ignored_keys
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.weights import Weights
from tailrace_engine.models import gpt2, llama
from tailrace_engine.models.decoder import Decoder
from tailrace_kernels.ops import Ops, Packed
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError, first_line

log = logging.getLogger(__name__)

FAMILIES = {
    "llama": llama,
    "mistral": llama,
    "ministral": llama,
    "qwen2": llama,
    "qwen3": llama,
    "gpt2": gpt2,
}
# FSDP renames the class that it wraps, and the first Llama was spelt LLaMA.
ARCHITECTURES = re.compile(
    rf"(FSDP)?({'|'.join(FAMILIES)})(ForCausalLM|LMHeadModel|DoubleHeadsModel|Model)", re.IGNORECASE
)


def load_model(
    checkpoint: Checkpoint,
    ops: Ops[Packed],
    dtype: torch.dtype | None = None,
    max_model_len: int | None = None,
    *,
    shard: Shard | None = None,
    adapters: Sequence[str] = (),
    bits: int | None = None,
) -> Decoder[Packed]:
    shard = shard or Shard()
    config = checked_config(checkpoint, max_model_len, shard)
    identity.check_no_adapter(checkpoint, adapters)
    updates = Adapters(adapters)
    weights = Weights(checkpoint.weight_files(), dtype)
    make = LayerLoader(ops, weights, shard, updates, bits)
    positions = max_model_len or cache_window(config) or trained_context(config)
    model: Decoder[Packed] = FAMILIES[config.model_type].build(config, make, positions)
    weights.check_all_read()
    updates.check_all_taken()
    if shard.rank == 0:
        warn_of_config(checkpoint, config)
        weights.warn()
        updates.warn()
    return model


def checked_config(checkpoint: Checkpoint, max_model_len: int | None, shard: Shard) -> Any:
    config = load_config(checkpoint)
    FAMILIES[config.model_type].check(config)
    heads = config.num_attention_heads
    shard.check(heads, getattr(config, "num_key_value_heads", heads))
    window = cache_window(config)
    if window and max_model_len and max_model_len > window:
        raise StartupError(
            f"--max-model-len {max_model_len} is past the sliding_window in config.json, which a "
            f"{config.model_type} model does not have: use at most {window}, or remove the key"
        )
    check_context(max_model_len, trained_context(config))
    return config


def check_context(asked: int | None, trained: int) -> None:
    if asked and asked > trained:
        raise StartupError(
            f"--max-model-len {asked} is past the model's context: use at most {trained}"
        )


def load_config(checkpoint: Checkpoint) -> Any:
    raw = raw_config(checkpoint)
    check_architecture(raw)
    for reference in identity.custom_code(raw, "AutoModelForCausalLM"):
        is_copy = identity.is_copy_of_transformers(reference, raw["model_type"])
        if checkpoint.trust_remote_code or not is_copy:
            raise StartupError(
                f"auto_map in config.json names custom code ({reference}), which Tailrace cannot "
                f"run: remove auto_map only if the model is a plain {raw['model_type']}"
            )
    if quantization := raw.get("quantization_config"):
        method = (
            quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        )
        raise StartupError(
            f"the checkpoint is quantized ({method}): "
            "use the model's float32, float16 or bfloat16 release"
        )
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # config validators raise classes of their own
        raise StartupError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    check_keys(raw, config)
    return config


def raw_config(checkpoint: Checkpoint) -> dict[str, Any]:
    raw = read_json(checkpoint.folder / "config.json")
    if "configuration_files" in raw:  # one for each release of Transformers
        try:
            raw, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"cannot read configuration_files: {first_line(error)}") from error
    return raw


def check_architecture(raw: dict[str, Any]) -> None:
    kind = str(raw.get("model_type"))
    names = architectures(raw)
    generates = any(ARCHITECTURES.fullmatch(name) or name.endswith("CausalLM") for name in names)
    if kind not in FAMILIES or (names and not generates):
        raise StartupError(
            f"the architecture {names[0] if names else kind} is not supported: "
            f"use a causal language model of type {', '.join(FAMILIES)}, or a "
            "sentence-transformers model"
        )


def architectures(raw: dict[str, Any]) -> list[str]:
    names = raw.get("architectures") or []
    return list(map(str, names if isinstance(names, list) else [names]))


def warn_of_config(checkpoint: Checkpoint, config: Any) -> None:
    raw = raw_config(checkpoint)
    identity.warn_of_unused_code(identity.custom_code(raw, "AutoModelForCausalLM"))
    identity.warn_of_custom_generate(checkpoint)
    ignored = ignored_keys(raw, config)
    ignored += [
        f"the architecture {name}"
        for name in architectures(raw)
        if not ARCHITECTURES.fullmatch(name)
    ]
    if ignored:
        log.warning(
            "config.json has %s, which Tailrace ignores, as Transformers' %s model does.",
            ", ".join(ignored),
            config.model_type,
        )
    if window := cache_window(config):
        log.warning(
            "The context is at most %d tokens, because config.json has a sliding_window that a %s "
            "model does not have. Remove the key to attend to the whole context.",
            window,
            config.model_type,
        )


def trained_context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope["factor"] if rope.get("rope_type") == "linear" else 1
    return int(config.max_position_embeddings * factor)


def cache_window(config: Any) -> int | None:
    """A window in a family that has none, if it is shorter than the context.

    Transformers' cache then drops old tokens while its attention keeps them, so past the window
    it has no single answer to match.
    """
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if config.model_type not in ("llama", "gpt2") or "sliding_attention" not in kinds:
        return None
    return window if isinstance(window, int) and 0 < window < trained_context(config) else None
