"""Builds a core: picks the back end, loads the model and sizes the KV pool."""

import math
from typing import Any

import torch

from tailrace_engine import host
from tailrace_engine.core import Core
from tailrace_engine.messages import Capacity
from tailrace_engine.models.decoder import Decoder
from tailrace_engine.models.loader import load_model
from tailrace_engine.runner import ModelRunner
from tailrace_engine.scheduler import Limits, Scheduler
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.backends import load_ops
from tailrace_kernels.reference import ReferenceOps
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

KV_SHARE_OF_MEMORY = 0.25


def build_core(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[Core, Capacity]:
    threads = settings.threads or host.available_cores()
    try:
        ops = load_ops(settings.backend, threads)
    except ImportError as error:
        raise StartupError(f"--backend {settings.backend}: {error}") from error
    torch.set_num_threads(threads)
    model = load_model(checkpoint, ops, torch_dtype(settings.dtype), settings.max_model_len)
    if not isinstance(ops, ReferenceOps):
        torch.set_num_threads(1)  # torch's pool would spin against the kernels' own

    kv_dtype = torch_dtype(settings.kv_cache_dtype) or torch.float16
    capacity = plan_capacity(model, kv_dtype, settings)
    limits = Limits(
        capacity.num_blocks,
        settings.block_size,
        settings.max_num_seqs,
        capacity.max_num_batched_tokens,
        settings.enable_prefix_caching,
        settings.enable_chunked_prefill,
    )
    try:
        runner = ModelRunner(
            model, limits, capacity.max_model_len, kv_dtype, eager=settings.enforce_eager
        )
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"cannot reserve the engine's buffers ({error}): lower --kv-cache-memory-bytes, "
            "--max-num-batched-tokens or --max-num-seqs"
        ) from error
    return Core(Scheduler(limits), runner), capacity


def plan_capacity(model: Decoder[Any], kv_dtype: torch.dtype, settings: EngineSettings) -> Capacity:
    block_size = settings.block_size
    try:
        block_bytes = sum(map(math.prod, model.kv_block_shapes(block_size))) * kv_dtype.itemsize
    except ValueError as error:
        raise StartupError(f"--block-size: {error}") from error
    memory = settings.kv_cache_memory_bytes or int(host.available_memory() * KV_SHARE_OF_MEMORY)
    num_blocks = memory // block_bytes
    fitting = num_blocks * block_size

    wanted = settings.max_model_len or 2
    if wanted > fitting:
        lower = f"lower --max-model-len to {fitting} or " if fitting >= 2 else ""
        raise StartupError(
            f"the KV pool of {memory} bytes holds {fitting} tokens, not {wanted}: {lower}"
            f"raise --kv-cache-memory-bytes to {-(-wanted // block_size) * block_bytes}"
        )
    max_model_len = min(model.max_positions, fitting)
    note = ""
    if max_model_len < model.max_positions:
        note = (
            f"The context is cut from {model.max_positions} to the {fitting} tokens that the KV "
            "pool holds; --kv-cache-memory-bytes raises it."
        )
    budget = settings.max_num_batched_tokens
    return Capacity(
        backend=model.ops.description,
        vocab_size=model.vocab_size,
        max_model_len=max_model_len,
        max_num_batched_tokens=budget
        if settings.enable_chunked_prefill
        else max(budget, max_model_len),
        num_blocks=num_blocks,
        block_size=block_size,
        kv_bytes_per_token=block_bytes // block_size,
        note=note,
    )


def torch_dtype(name: str) -> torch.dtype | None:
    return None if name == "auto" else getattr(torch, name)
