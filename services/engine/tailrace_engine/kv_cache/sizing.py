"""Works out how many blocks a pool has, and how long a context they can hold."""

from bisect import bisect_right
from functools import partial
from typing import NamedTuple

from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.settings import EngineSettings
from tailrace_shared.errors import StartupError

CPU_STEP_TOKENS = 256
GPU_STEP_TOKENS = 4096
SHORTEST_CONTEXT = 2  # a token of prompt and a token of output


class PoolSize(NamedTuple):
    num_blocks: int
    max_model_len: int


def step_budget(settings: EngineSettings, max_model_len: int, *, on_gpu: bool) -> int:
    """Return the most tokens that a step computes."""
    budget = settings.max_num_batched_tokens or (GPU_STEP_TOKENS if on_gpu else CPU_STEP_TOKENS)
    if settings.enable_chunked_prefill:
        return budget
    return max(budget, max_model_len)


def size_pool(
    layout: KVCacheLayout,
    settings: EngineSettings,
    *,
    memory_bytes: int,
    block_bytes: int,
    max_positions: int,
    on_gpu: bool,
) -> PoolSize:
    """The context is cut until one request fits the pool alone, as the scheduler requires."""
    num_blocks = memory_bytes // block_bytes
    peak_blocks = partial(
        layout.peak_blocks,
        block_size=settings.block_size,
        chunk_size=step_budget(settings, max_positions, on_gpu=on_gpu),
    )
    longest = bisect_right(range(1, max_positions + 1), num_blocks, key=peak_blocks)
    wanted = settings.max_model_len or SHORTEST_CONTEXT
    if longest >= wanted:
        return PoolSize(num_blocks, max_model_len=longest)

    advice = f"raise --kv-cache-memory-bytes to {peak_blocks(wanted) * block_bytes}"
    if on_gpu:
        advice += " (or --gpu-memory-utilization)"
    if longest >= SHORTEST_CONTEXT:
        advice = f"lower --max-model-len to {longest} or {advice}"
    raise StartupError(
        f"the KV pool of {memory_bytes} bytes holds {longest} tokens, not {wanted}: {advice}"
    )
