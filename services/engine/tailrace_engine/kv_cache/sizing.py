"""Divides the pool between blocks and recurrent states, and finds the context that it holds."""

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
    max_num_seqs: int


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
    itemsize: int,
    max_positions: int,
    on_gpu: bool,
    max_joint_span: int = 0,
) -> PoolSize:
    """The context is cut until one request fits the pool alone, as the scheduler requires.

    The running requests' states get at most half of the memory, and no more than leaves room for
    --max-model-len. There is always room for one.
    """
    block_bytes = layout.block_bytes(itemsize)
    blocks_per_state = layout.blocks_per_state(itemsize)
    peak_blocks = partial(
        layout.peak_blocks,
        block_size=settings.block_size,
        chunk_size=step_budget(settings, max_positions, on_gpu=on_gpu) + max_joint_span,
    )
    wanted = settings.max_model_len or SHORTEST_CONTEXT
    num_blocks = memory_bytes // block_bytes
    max_num_seqs = settings.max_num_seqs
    if blocks_per_state:
        for_states = min(num_blocks // 2, num_blocks - peak_blocks(wanted))
        max_num_seqs = max(1, min(max_num_seqs, for_states // blocks_per_state))
        num_blocks -= max_num_seqs * blocks_per_state
    longest = bisect_right(range(1, max_positions + 1), num_blocks, key=peak_blocks)
    if longest >= wanted:
        return PoolSize(num_blocks, max_model_len=longest, max_num_seqs=max_num_seqs)

    needed_bytes = (peak_blocks(wanted) + blocks_per_state) * block_bytes
    advice = f"raise --kv-cache-memory-bytes to {needed_bytes}"
    if on_gpu:
        advice += " (or --gpu-memory-utilization)"
    if longest >= SHORTEST_CONTEXT:
        advice = f"lower --max-model-len to {longest} or {advice}"
    raise StartupError(
        f"the KV pool of {memory_bytes} bytes holds {longest} tokens, not {wanted}: {advice}"
    )
