"""`tailrace plan`."""

from typing import Any, NamedTuple

from tailrace.cli.settings import PlanSettings
from tailrace_engine.core.build import torch_dtype
from tailrace_engine.models.loader import load_config
from tailrace_engine.settings import BITS
from tailrace_kernels.quantize import GROUP
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

GIB = 2**30


class Sizes(NamedTuple):
    weights: int
    kv_per_token: int


def sizes(config: Any, settings: PlanSettings) -> Sizes:
    """Norms and biases are left out: they are under a thousandth."""
    width, heads, layers = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    dim = getattr(config, "head_dim", None) or width // heads
    kv_width = getattr(config, "num_key_value_heads", heads) * dim
    is_gpt2 = config.model_type == "gpt2"
    inner = 2 * (config.n_inner or 4 * width) if is_gpt2 else 3 * config.intermediate_size
    matrices = layers * width * (2 * heads * dim + 2 * kv_width + inner)
    table, positions = config.vocab_size * width, config.n_positions * width if is_gpt2 else 0

    dtype, kv_dtype = (
        torch_dtype(settings.dtype) or config.dtype,
        torch_dtype(settings.kv_cache_dtype),
    )
    plain = dtype.itemsize if dtype else 4
    if bits := BITS.get(settings.quantization or ""):
        rest = matrices * (bits / 8 + 2 / GROUP[bits]) + table * (1 + 2 / GROUP[8])
    else:
        rest = (matrices + table * (not config.tie_word_embeddings)) * plain
    kv_bytes = 2 * layers * kv_width * (kv_dtype.itemsize if kv_dtype else 2)
    return Sizes(round(rest + (table + positions) * plain), kv_bytes)


def report(model: str, memory: int, source: ModelSettings, settings: PlanSettings) -> None:
    weights, per_token = sizes(load_config(Checkpoint.find(model, source)), settings)
    block = settings.block_size
    blocks = max(0, memory - weights) // (per_token * block)
    print(f"Weights   {weights / GIB:,.2f} GiB of {memory / GIB:,.2f}")
    print(f"KV cache  {per_token:,} bytes a token; {blocks * block:,} tokens fit")
    print(f"Requests  {blocks // -(-settings.length // block):,} of {settings.length:,} tokens")
    print("The process and a step's activations need room too: about 1 GiB, or a few on a GPU.")
