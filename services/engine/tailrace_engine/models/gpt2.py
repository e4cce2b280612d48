"""GPT-2: learned positions, LayerNorm, GELU, and matrices stored transposed."""

from dataclasses import replace
from typing import Any

from tailrace_engine.loading.layer_loader import LayerLoader, Part
from tailrace_engine.loading.weights import progress
from tailrace_engine.models.decoder import Decoder, Layer
from tailrace_kernels.ops import Attention, Norm, Packed
from tailrace_shared.errors import StartupError


def check(config: Any) -> None:
    if config.activation_function not in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        raise StartupError(
            f"activation_function {config.activation_function!r} is not supported: "
            "use a model with gelu_new"
        )


def build(config: Any, make: LayerLoader[Packed], max_positions: int) -> Decoder[Packed]:
    make, width, vocab_size = replace(make, transposed=True), config.n_embd, config.vocab_size
    inner, dim = config.n_inner or 4 * width, width // config.n_head
    channels, own = make.shard.heads(config.n_head, dim), make.shard.part(inner)
    thirds = [range(at + channels.start, at + channels.stop) for at in (0, width, 2 * width)]

    def norm(name: str) -> Norm:
        return make.norm(name, width, config.layer_norm_epsilon, centred=True)

    def layer(index: int) -> Layer[Packed]:
        name, heads = f"h.{index}", len(channels) // dim
        scale = dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv = [Part(f"{name}.attn.c_attn", 3 * width, third) for third in thirds]
        return Layer(
            attention_norm=norm(f"{name}.ln_1"),
            qkv=make.column_parallel(qkv, width, biased=True),
            attention=Attention(heads, heads, dim, scale),
            output=make.row_parallel(f"{name}.attn.c_proj", width, channels, width, biased=True),
            mlp_norm=norm(f"{name}.ln_2"),
            up=make.column_parallel(
                [Part(f"{name}.mlp.c_fc", inner, own)], width, "gelu", biased=True
            ),
            down=make.row_parallel(f"{name}.mlp.c_proj", inner, own, width, biased=True),
        )

    layers = [layer(index) for index in progress(range(config.n_layer))]
    tables = make.vocabulary("wte", vocab_size, width, tied=config.tie_word_embeddings)
    positions = make.table("wpe", config.n_positions, width)
    return Decoder(
        make.ops, make.shard, vocab_size, max_positions, layers, norm("ln_f"), *tables, positions
    )
