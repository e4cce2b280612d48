"""`tailrace plan`: says how many requests fit in a given memory, from a model's config alone."""

from typing import Any, NamedTuple

import torch

from tailrace.cli.settings import PlanSettings
from tailrace_engine.core.build import torch_dtype
from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.kv_cache.sizing import GPU_STEP_TOKENS
from tailrace_engine.models.footprint import measure_footprint
from tailrace_engine.models.loader import load_config
from tailrace_engine.settings import BITS
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

GIB = 2**30


class Sizes(NamedTuple):
    """All are in bytes."""

    weights: int
    kv_per_token: int
    kv_per_request: int  # at its peak, which a sliding window lowers


def sizes(config: Any, settings: PlanSettings) -> Sizes:
    dtype = torch_dtype(settings.dtype) or config.dtype or torch.float32
    kv_dtype = torch_dtype(settings.kv_cache_dtype) or torch.float16
    footprint = measure_footprint(config, dtype, BITS.get(settings.quantization or ""))
    layout = KVCacheLayout.of(footprint.cache_specs, max_positions=settings.length)
    values_per_slot = sum(2 * each.num_kv_heads * each.head_dim for each in layout.tensors)
    slot_bytes = values_per_slot * kv_dtype.itemsize
    # A GPU's steps are the larger ones, so a CPU's window never needs more blocks than this.
    peak_blocks = layout.peak_blocks(
        settings.length, block_size=settings.block_size, chunk_size=GPU_STEP_TOKENS
    )
    return Sizes(
        weights=footprint.weight_bytes,
        kv_per_token=len(layout.windows) * slot_bytes,
        kv_per_request=peak_blocks * settings.block_size * slot_bytes,
    )


def report(model: str, memory: int, source: ModelSettings, settings: PlanSettings) -> None:
    config = load_config(Checkpoint.find(model, source))
    weights, kv_per_token, kv_per_request = sizes(config, settings)
    pool_bytes = max(0, memory - weights)
    block_size = settings.block_size
    num_blocks = pool_bytes // (kv_per_token * block_size)
    num_requests = pool_bytes // kv_per_request
    print(f"Weights   {weights / GIB:,.2f} GiB of {memory / GIB:,.2f}")
    print(f"KV cache  {kv_per_token:,} bytes a token; {num_blocks * block_size:,} tokens fit")
    print(f"Requests  {num_requests:,} of {settings.length:,} tokens")
    print("The process and a step's activations need room too: about 1 GiB, or a few on a GPU.")
