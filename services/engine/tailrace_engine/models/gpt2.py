"""GPT-2: learned positions, LayerNorm, GELU, and matrices stored transposed."""

from typing import Any

from tailrace_engine.models.decoder import Decoder, Layer
from tailrace_engine.models.weights import Weights, progress
from tailrace_kernels.ops import Activation, Attention, Norm, Ops, Packed
from tailrace_shared.errors import StartupError


def check(config: Any) -> None:
    if config.activation_function not in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        raise StartupError(
            f"activation_function {config.activation_function!r} is not supported: "
            "use a model with gelu_new"
        )


def build(config: Any, weights: Weights, ops: Ops[Packed], max_positions: int) -> Decoder[Packed]:
    width, heads, vocab_size = config.n_embd, config.n_head, config.vocab_size
    inner, head_dim = config.n_inner or 4 * width, width // heads

    def norm(name: str) -> Norm:
        weight, bias = (weights.vector(f"{name}.{part}", width) for part in ("weight", "bias"))
        return Norm(weight, config.layer_norm_epsilon, bias)

    def linear(name: str, inputs: int, outputs: int, activation: Activation = "none") -> Packed:
        matrix = weights.matrix(f"{name}.weight", inputs, outputs).T.contiguous()
        return ops.pack(matrix, weights.vector(f"{name}.bias", outputs), activation)

    def layer(index: int) -> Layer[Packed]:
        name = f"h.{index}"
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return Layer(
            attention_norm=norm(f"{name}.ln_1"),
            qkv=linear(f"{name}.attn.c_attn", width, 3 * width),
            attention=Attention(heads, heads, head_dim, scale),
            output=linear(f"{name}.attn.c_proj", width, width),
            mlp_norm=norm(f"{name}.ln_2"),
            up=linear(f"{name}.mlp.c_fc", width, inner, "gelu"),
            down=linear(f"{name}.mlp.c_proj", inner, width),
        )

    def table(name: str, rows: int) -> Packed:
        return ops.pack(weights.matrix(f"{name}.weight", rows, width))

    layers = [layer(index) for index in progress(range(config.n_layer))]
    embedding, positions = table("wte", vocab_size), table("wpe", config.n_positions)
    head = embedding if config.tie_word_embeddings else table("lm_head", vocab_size)
    return Decoder(ops, vocab_size, max_positions, embedding, layers, norm("ln_f"), head, positions)
