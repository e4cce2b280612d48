"""`tailrace plan`: says how many requests fit in a given memory, from a model's config alone."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tailrace.cli.settings import PlanSettings
from tailrace_engine.core.build import torch_dtype
from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.kv_cache.sizing import GPU_STEP_TOKENS
from tailrace_engine.loading.context_length import context_length
from tailrace_engine.loading.quantized.scheme import Scheme, find_scheme, rounding_method
from tailrace_engine.models.config import load_config, raw_config
from tailrace_engine.models.footprint import measure_footprint
from tailrace_engine.pooling.encoder import count_parameters
from tailrace_engine.vision.loader import count_weights, empty_tower, tower_family
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.images.processors import why_no_images
from tailrace_shared.settings import ModelSettings

GIB = 2**30
LARGEST_BARE_GIB = 100_000  # No model fits in so few bytes.


class Sizes(NamedTuple):
    """All are in bytes."""

    weights: int
    kv_per_token: int
    state_per_request: int  # of the recurrent layers
    per_request: int  # its state and its KV at the peak, which a sliding window lowers


def weight_dtype(config: Any, settings: PlanSettings) -> torch.dtype:
    return torch_dtype(settings.dtype) or config.dtype or torch.float32


def tower_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    if why_no_images(checkpoint):
        return 0
    return count_weights(empty_tower(tower_family(checkpoint))) * dtype.itemsize


def sizes(config: Any, settings: PlanSettings, scheme: Scheme | None = None) -> Sizes:
    dtype = weight_dtype(config, settings)
    itemsize = (torch_dtype(settings.kv_cache_dtype) or torch.float16).itemsize
    block_size = settings.block_size
    method = rounding_method(settings.quantization, scheme)
    footprint = measure_footprint(config, method, scheme=scheme)
    layout = KVCacheLayout.of(
        footprint.cache_specs, settings.length, lambda spec: spec.values_per_token * block_size
    )
    block_bytes = layout.block_bytes(itemsize)
    state_bytes = layout.blocks_per_state(itemsize) * block_bytes
    # A GPU's steps are the larger ones, so a CPU's window never needs more blocks than this.
    peak_blocks = layout.peak_blocks(
        settings.length, block_size=block_size, chunk_size=GPU_STEP_TOKENS
    )
    return Sizes(
        weights=footprint.weight_bytes(dtype),
        kv_per_token=len(layout.windows) * block_bytes // block_size,
        state_per_request=state_bytes,
        per_request=peak_blocks * block_bytes + state_bytes,
    )


def report(model: str, memory: int, source: ModelSettings, settings: PlanSettings) -> None:
    if memory <= LARGEST_BARE_GIB:
        memory *= GIB
    checkpoint = Checkpoint.find(model, source)
    if checkpoint.generates:
        report_generator(checkpoint, memory, settings)
    else:
        report_encoder(checkpoint, memory, settings)
    print("The process and a step's activations need room too: about 1 GiB, or a few on a GPU.")


def report_encoder(checkpoint: Checkpoint, memory: int, settings: PlanSettings) -> None:
    if settings.quantization:
        raise StartupError("--quantization does not apply to an embedding model or a classifier")
    dtype = torch_dtype(settings.dtype) or torch.float32
    weights = count_parameters(checkpoint) * dtype.itemsize
    print_weights(weights, memory)
    print("KV cache  none: an embedding model or a classifier keeps nothing between steps")


def print_weights(weights: int, memory: int) -> None:
    verdict = "" if weights <= memory else ": they do not fit"
    print(f"Weights   {weights / GIB:,.2f} GiB of {memory / GIB:,.2f}{verdict}")


def report_generator(checkpoint: Checkpoint, memory: int, settings: PlanSettings) -> None:
    config = load_config(checkpoint)
    context = context_length(config, None)
    is_cut = settings.length > context
    if is_cut:
        settings = replace(settings, length=context)
    scheme = find_scheme(checkpoint, raw_config(checkpoint))
    weights, kv_per_token, state_per_request, per_request = sizes(config, settings, scheme)
    tower = tower_bytes(checkpoint, weight_dtype(config, settings))
    weights += tower
    pool_bytes = max(0, memory - weights)
    block_size = settings.block_size
    num_blocks = pool_bytes // (kv_per_token * block_size)
    num_requests = pool_bytes // per_request
    print_weights(weights, memory)
    if tower:
        print(f"Vision    {tower / GIB:,.2f} GiB of those, which --language-model-only leaves out")
    print(f"KV cache  {kv_per_token:,} bytes a token; {num_blocks * block_size:,} tokens fit")
    if state_per_request:
        print(f"States    {state_per_request:,} bytes a request, from the same memory")
    remark = ", which is the model's whole context" if is_cut else ""
    print(f"Requests  {num_requests:,} of {settings.length:,} tokens{remark}")
