"""From a checkpoint to a packed model. Whatever can be refused is refused before the download."""

from typing import Any

import torch
from transformers import AutoConfig

from tailrace_engine.models import gpt2, llama
from tailrace_engine.models.decoder import Decoder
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
) -> Decoder[Packed]:
    config = load_config(checkpoint)
    family = FAMILIES[config.model_type]
    family.check(config)
    trained = trained_context(config)
    if max_model_len and max_model_len > trained:
        raise StartupError(
            f"--max-model-len {max_model_len} is past the model's context: use at most {trained}"
        )
    weights = Weights(checkpoint.weight_files(), dtype)
    model: Decoder[Packed] = family.build(config, weights, ops, max_model_len or trained)
    return model


def load_config(checkpoint: Checkpoint) -> Any:
    raw = read_json(checkpoint.folder / "config.json")
    kind, architectures = raw.get("model_type"), raw.get("architectures") or []
    generates = any(name.endswith(("CausalLM", "LMHeadModel", "Model")) for name in architectures)
    if kind not in FAMILIES or (architectures and not generates):
        raise StartupError(
            f"the architecture {architectures[0] if architectures else kind} is not supported: "
            f"use a causal language model of type {', '.join(FAMILIES)}"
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
