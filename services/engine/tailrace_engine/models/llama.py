"""Llama and its kin: Mistral adds a window, Qwen2 biases, and Qwen3 norms on Q and K."""

from typing import Any

from tailrace_engine.layers.rope import check_rope, rope_table
from tailrace_engine.loading.layer_loader import LayerLoader, Part
from tailrace_engine.loading.weights import progress
from tailrace_engine.models.decoder import Decoder, Layer
from tailrace_kernels.ops import Attention, Norm, Packed
from tailrace_shared.errors import StartupError


def check(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"hidden_act {config.hidden_act!r} is not supported: use a SiLU model")
    check_rope(config.rope_parameters)
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(
                f"layer_types has {kind!r}, which is not supported: use a model with only "
                "full_attention and sliding_attention"
            )


def build(config: Any, make: LayerLoader[Packed], max_positions: int) -> Decoder[Packed]:
    width, inner, vocab_size = config.hidden_size, config.intermediate_size, config.vocab_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = getattr(config, "head_dim", None) or width // heads
    rope = rope_table(config.rope_parameters, dim, max_positions).to(make.ops.device)
    q, kv, own = (
        make.shard.heads(heads, dim),
        make.shard.heads(kv_heads, dim),
        make.shard.part(inner),
    )
    # Each family has only some of these keys, and Transformers ignores the rest.
    output_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
    qkv_bias = output_bias or config.model_type == "qwen2"
    mlp_bias = config.model_type == "llama" and config.mlp_bias

    def norm(name: str, size: int = width) -> Norm:
        return make.norm(name, size, config.rms_norm_eps)

    def layer(index: int) -> Layer[Packed]:
        name = f"layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        q_norm, k_norm = (
            norm(f"{attn}.{part}_norm", dim) if config.model_type == "qwen3" else None
            for part in "qk"
        )
        qkv = [Part(f"{attn}.q_proj", heads * dim, q)]
        qkv += [Part(f"{attn}.{part}_proj", kv_heads * dim, kv) for part in "kv"]
        gate_up = [Part(f"{mlp}.{part}_proj", inner, own) for part in ("gate", "up")]
        window = sliding_window(config, index)
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=make.column_parallel(qkv, width, biased=qkv_bias),
            attention=Attention(
                len(q) // dim, len(kv) // dim, dim, dim**-0.5, window, rope, q_norm, k_norm
            ),
            output=make.row_parallel(f"{attn}.o_proj", heads * dim, q, width, biased=output_bias),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            up=make.column_parallel(gate_up, width, "swiglu", biased=mlp_bias),
            down=make.row_parallel(f"{mlp}.down_proj", inner, own, width, biased=mlp_bias),
        )

    layers = [layer(index) for index in progress(range(config.num_hidden_layers))]
    tables = make.vocabulary("embed_tokens", vocab_size, width, tied=config.tie_word_embeddings)
    return Decoder(make.ops, make.shard, vocab_size, max_positions, layers, norm("norm"), *tables)


def sliding_window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if config.model_type == "llama" or (kinds and kinds[layer] != "sliding_attention"):
        return None
    window: int | None = config.sliding_window
    return window
