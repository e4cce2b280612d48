"""From a checkpoint to a packed model. Whatever can be refused is refused before the download."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig

from tailrace_engine.models import gpt2, llama
from tailrace_engine.models.assembler import Assembler
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.lora import Adapters
from tailrace_engine.models.shard import Shard
from tailrace_engine.models.weights import Weights
from tailrace_kernels.ops import Ops, Packed
from tailrace_shared.checkpoint import Checkpoint, read_json
from tailrace_shared.errors import StartupError

FAMILIES = {"llama": llama, "mistral": llama, "qwen2": llama, "qwen3": llama, "gpt2": gpt2}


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
    config, updates = checked_config(checkpoint, max_model_len, shard), Adapters(adapters)
    make = Assembler(ops, Weights(checkpoint.weight_files(), dtype), shard, updates, bits)
    positions = max_model_len or trained_context(config)
    model: Decoder[Packed] = FAMILIES[config.model_type].build(config, make, positions)
    updates.check_all_taken()
    return model


def checked_config(checkpoint: Checkpoint, max_model_len: int | None, shard: Shard) -> Any:
    config = load_config(checkpoint)
    FAMILIES[config.model_type].check(config)
    heads = config.num_attention_heads
    shard.check(heads, getattr(config, "num_key_value_heads", heads))
    check_context(max_model_len, trained_context(config))
    return config


def check_context(asked: int | None, trained: int) -> None:
    if asked and asked > trained:
        raise StartupError(
            f"--max-model-len {asked} is past the model's context: use at most {trained}"
        )


def load_config(checkpoint: Checkpoint) -> Any:
    raw = read_json(checkpoint.folder / "config.json")
    kind, architectures = raw.get("model_type"), raw.get("architectures") or []
    generates = any(name.endswith(("CausalLM", "LMHeadModel", "Model")) for name in architectures)
    if kind not in FAMILIES or (architectures and not generates):
        raise StartupError(
            f"the architecture {architectures[0] if architectures else kind} is not supported: "
            f"use a causal language model of type {', '.join(FAMILIES)}, or a "
            "sentence-transformers model"
        )
    if quantization := raw.get("quantization_config"):
        raise StartupError(
            f"the checkpoint is quantized ({quantization.get('quant_method')}): "
            "use the model's float32, float16 or bfloat16 release"
        )
    try:
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # config validators raise classes of their own
        raise StartupError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def trained_context(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    factor = rope["factor"] if rope.get("rope_type") == "linear" else 1
    return int(config.max_position_embeddings * factor)
