"""Llama and its kin: Mistral adds a window, Qwen2 biases, and Qwen3 norms on Q and K."""

from typing import Any

import torch

from tailrace_engine.models.decoder import Decoder, Layer
from tailrace_engine.models.rope import check_rope, rope_table
from tailrace_engine.models.weights import Weights, progress
from tailrace_kernels.ops import Activation, Attention, Norm, Ops, Packed
from tailrace_shared.errors import StartupError


def check(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported: use a SiLU model")
    check_rope(config.rope_parameters)


def build(config: Any, weights: Weights, ops: Ops[Packed], max_positions: int) -> Decoder[Packed]:
    width, inner, vocab_size = config.hidden_size, config.intermediate_size, config.vocab_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", None) or width // heads
    rope = rope_table(config.rope_parameters, head_dim, max_positions)

    def norm(name: str, size: int = width) -> Norm:
        return Norm(weights.vector(f"{name}.weight", size), config.rms_norm_eps)

    def fused(
        prefix: str, parts: dict[str, int], inputs: int, activation: Activation = "none"
    ) -> Packed:
        named = [(f"{prefix}.{part}_proj", size) for part, size in parts.items()]
        matrix = torch.cat([weights.matrix(f"{name}.weight", size, inputs) for name, size in named])
        if f"{named[0][0]}.bias" not in weights:
            return ops.pack(matrix, None, activation)
        bias = torch.cat([weights.vector(f"{name}.bias", size) for name, size in named])
        return ops.pack(matrix, bias, activation)

    def layer(index: int) -> Layer[Packed]:
        name = f"layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        q_norm, k_norm = (
            norm(f"{attn}.{part}_norm", head_dim) if config.model_type == "qwen3" else None
            for part in "qk"
        )
        window, kv_width = sliding_window(config, index), kv_heads * head_dim
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=fused(attn, {"q": heads * head_dim, "k": kv_width, "v": kv_width}, width),
            attention=Attention(
                heads, kv_heads, head_dim, head_dim**-0.5, window, rope, q_norm, k_norm
            ),
            output=fused(attn, {"o": width}, heads * head_dim),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            up=fused(mlp, {"gate": inner, "up": inner}, width, "swiglu"),
            down=fused(mlp, {"down": width}, inner),
        )

    def table(name: str) -> Packed:
        return ops.pack(weights.matrix(f"{name}.weight", vocab_size, width))

    layers = [layer(index) for index in progress(range(config.num_hidden_layers))]
    tied = config.tie_word_embeddings
    embedding = table(
        "lm_head" if tied and "embed_tokens.weight" not in weights else "embed_tokens"
    )
    head = embedding if tied else table("lm_head")
    return Decoder(ops, vocab_size, max_positions, embedding, layers, norm("norm"), head)


def sliding_window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if config.model_type == "llama" or (kinds and kinds[layer] != "sliding_attention"):
        return None
    window: int | None = config.sliding_window
    return window
