"""`tailrace plan`: says how many requests fit in a given memory, from a model's config alone."""

import math
from typing import Any, NamedTuple

import torch

from tailrace.cli.settings import PlanSettings
from tailrace_engine.core.build import torch_dtype
from tailrace_engine.models.footprint import measure_footprint
from tailrace_engine.models.loader import load_config
from tailrace_engine.settings import BITS
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

GIB = 2**30


class Sizes(NamedTuple):
    """Both are in bytes."""

    weights: int
    kv_per_token: int


def sizes(config: Any, settings: PlanSettings) -> Sizes:
    dtype = torch_dtype(settings.dtype) or config.dtype or torch.float32
    kv_dtype = torch_dtype(settings.kv_cache_dtype) or torch.float16
    footprint = measure_footprint(config, dtype, BITS.get(settings.quantization or ""))
    kv_values = sum(2 * spec.num_kv_heads * spec.head_dim for spec in footprint.cache_specs)
    return Sizes(footprint.weight_bytes, kv_values * kv_dtype.itemsize)


def report(model: str, memory: int, source: ModelSettings, settings: PlanSettings) -> None:
    weights, kv_per_token = sizes(load_config(Checkpoint.find(model, source)), settings)
    block_size = settings.block_size
    num_blocks = max(0, memory - weights) // (kv_per_token * block_size)
    num_requests = num_blocks // math.ceil(settings.length / block_size)
    print(f"Weights   {weights / GIB:,.2f} GiB of {memory / GIB:,.2f}")
    print(f"KV cache  {kv_per_token:,} bytes a token; {num_blocks * block_size:,} tokens fit")
    print(f"Requests  {num_requests:,} of {settings.length:,} tokens")
    print("The process and a step's activations need room too: about 1 GiB, or a few on a GPU.")
