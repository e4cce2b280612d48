"""Sizes the KV pool."""

import math

import torch

from tailrace_engine.messages import EngineInfo
from tailrace_engine.models.base import Model
from tailrace_engine.settings import EngineSettings
from tailrace_shared.errors import StartupError

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 256, 4096


def step_budget(settings: EngineSettings, device: torch.device, max_model_len: int) -> int:
    usual = CPU_STEP_TOKENS if device.type == "cpu" else GPU_STEP_TOKENS
    budget = settings.max_num_batched_tokens or usual
    return budget if settings.enable_chunked_prefill else max(budget, max_model_len)


def plan_capacity(
    model: Model, kv_dtype: torch.dtype, settings: EngineSettings, memory: int
) -> EngineInfo:
    block_size = settings.block_size
    try:
        block_bytes = (
            sum(
                math.prod(model.ops.kv_block_shape(s.num_kv_heads, s.head_dim, block_size))
                for s in model.cache_specs
            )
            * kv_dtype.itemsize
        )
    except ValueError as error:
        raise StartupError(f"--block-size: {error}") from error
    num_blocks = memory // block_bytes
    fitting = num_blocks * block_size

    wanted = settings.max_model_len or 2
    if wanted > fitting:
        lower = f"lower --max-model-len to {fitting} or " if fitting >= 2 else ""
        raise StartupError(
            f"the KV pool of {memory} bytes holds {fitting} tokens, not {wanted}: {lower}"
            f"raise --kv-cache-memory-bytes to {-(-wanted // block_size) * block_bytes}"
            + " (or --gpu-memory-utilization)"
            * (model.ops.device.type == "cuda")
        )
    max_model_len = min(model.max_positions, fitting)
    note = ""
    if max_model_len < model.max_positions:
        note = (
            f"The context is cut from {model.max_positions} to the {fitting} tokens that the KV "
            "pool holds; --kv-cache-memory-bytes raises it."
        )
    return EngineInfo(
        backend=model.ops.description,
        vocab_size=model.vocab_size,
        max_model_len=max_model_len,
        max_num_batched_tokens=step_budget(settings, model.ops.device, max_model_len),
        num_blocks=num_blocks,
        block_size=block_size,
        kv_bytes_per_token=block_bytes // block_size,
        note=note,
    )
