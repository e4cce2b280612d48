"""Builds a core: picks the back end, loads the model and sizes the KV pool."""

from functools import partial
from typing import Any

import torch

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.core.tensor_parallel import Leader
from tailrace_engine.kv_cache import system_limits
from tailrace_engine.kv_cache.sizing import plan_capacity, step_budget
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import EngineInfo, Loop
from tailrace_engine.models.base import Model
from tailrace_engine.models.loader import checked_config, load_config, load_model
from tailrace_engine.runner import gpu_memory
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.plan import Runner
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from tailrace_engine.settings import BITS, EngineSettings
from tailrace_engine.speculation.ngram import NgramProposer, SpeculativeConfig
from tailrace_engine.structured.constraints import Constraints
from tailrace_engine.structured.grammars import GrammarCompiler
from tailrace_kernels.backends import load_ops, resolve
from tailrace_kernels.ops import Ops, dtype_name
from tailrace_kernels.reference import ReferenceOps
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

KV_SHARE_OF_MEMORY = 0.25


def build_core(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[Loop, EngineInfo]:
    if checkpoint.embeds:
        from tailrace_engine.pooling.embedder import Embedder

        torch.set_num_threads(settings.threads or system_limits.available_cores())
        embedder = Embedder(checkpoint, settings, torch_dtype(settings.dtype))
        return embedder, embedder.capacity

    on_gpu = resolve(settings.backend) == "triton" and torch.cuda.is_available()
    build, size = partial(build_runner, checkpoint, settings), settings.tensor_parallel_size
    runner: Runner[Any]
    if size == 1:
        runner, capacity = build(Shard())
    else:
        checked_config(checkpoint, settings.max_model_len, Shard(0, size))
        if on_gpu:
            gpu_memory.check_count(size)
        checkpoint.weight_files()  # or every rank would download them
        runner = leader = Leader(build, size, "nccl" if on_gpu else "gloo")
        capacity = leader.capacity

    config = settings.speculative_config
    drafter = NgramProposer(SpeculativeConfig.parse(config)) if config else None
    limits = limits_of(settings, capacity.num_blocks, capacity.max_num_batched_tokens)
    constraints = Constraints(GrammarCompiler(checkpoint, capacity.vocab_size), capacity.vocab_size)
    # A draft is made from tokens that the host has read.
    overlap = int(on_gpu and not drafter)
    return EngineCore(Scheduler(limits, drafter), runner, overlap, constraints), capacity


def build_runner(
    checkpoint: Checkpoint, settings: EngineSettings, shard: Shard
) -> tuple[ModelRunner, EngineInfo]:
    threads = settings.threads or max(1, system_limits.available_cores() // shard.size)
    try:
        ops = load_ops(settings.backend, threads, shard.rank, deterministic=settings.deterministic)
    except ImportError as error:
        raise StartupError(f"--backend {settings.backend}: {error}") from error
    dtype, kv_dtype = choose_dtypes(checkpoint, settings, ops)
    free_at_start = torch.cuda.mem_get_info()[0] if ops.device.type == "cuda" else None
    torch.set_num_threads(threads)
    try:
        model = load_model(
            checkpoint,
            ops,
            dtype,
            settings.max_model_len,
            shard=shard,
            adapters=list(settings.adapters.values()),
            bits=BITS.get(settings.quantization or ""),
        )
        if not isinstance(ops, ReferenceOps):
            torch.set_num_threads(1)  # torch's pool would spin against the kernels' own
        return with_pool(model, kv_dtype, settings, free_at_start)
    except torch.OutOfMemoryError as error:
        raise gpu_memory.out_of_memory() from error


def with_pool(
    model: Model, kv_dtype: torch.dtype, settings: EngineSettings, gpu_free: int | None
) -> tuple[ModelRunner, EngineInfo]:
    def make_runner(limits: SchedulerConfig, max_model_len: int) -> ModelRunner:
        return ModelRunner(model, limits, max_model_len, kv_dtype, eager=settings.enforce_eager)

    if settings.kv_cache_memory_bytes:
        memory = settings.kv_cache_memory_bytes
    elif gpu_free is not None:
        limits = limits_of(
            settings, 1, step_budget(settings, model.ops.device, model.max_positions)
        )
        memory = gpu_memory.measure_pool(model, make_runner, limits, settings, gpu_free)
    else:
        share = int(system_limits.available_memory() * KV_SHARE_OF_MEMORY / model.shard.size)
        memory = model.shard.least(share, model.ops.device)
    capacity = plan_capacity(model, kv_dtype, settings, memory)
    limits = limits_of(settings, capacity.num_blocks, capacity.max_num_batched_tokens)
    try:
        return make_runner(limits, capacity.max_model_len), capacity
    except (OSError, OverflowError) as error:
        raise StartupError(
            f"cannot reserve the engine's buffers ({error}): lower --kv-cache-memory-bytes, "
            "--max-num-batched-tokens or --max-num-seqs"
        ) from error


def choose_dtypes(
    checkpoint: Checkpoint, settings: EngineSettings, ops: Ops[Any]
) -> tuple[torch.dtype | None, torch.dtype]:
    dtype, kv_dtype = torch_dtype(settings.dtype), torch_dtype(settings.kv_cache_dtype)
    if ops.device.type == "cuda":
        stored = dtype_name(load_config(checkpoint).dtype)  # a torch type, or its name
        dtype = dtype or (torch.bfloat16 if stored == "bfloat16" else torch.float16)
        kv_dtype = kv_dtype or dtype
        gpu_memory.check_dtype("--dtype", dtype)
        gpu_memory.check_dtype("--kv-cache-dtype", kv_dtype)
    if (kv_dtype := kv_dtype or torch.float16) not in ops.kv_dtypes:
        raise StartupError(
            f"--kv-cache-dtype {settings.kv_cache_dtype} needs a GPU: use float16 on a CPU"
        )
    return dtype, kv_dtype


def limits_of(settings: EngineSettings, num_blocks: int, budget: int) -> SchedulerConfig:
    return SchedulerConfig(
        num_blocks,
        settings.block_size,
        settings.max_num_seqs,
        budget,
        settings.enable_prefix_caching,
        settings.enable_chunked_prefill,
    )


def torch_dtype(name: str) -> torch.dtype | None:
    if name.startswith("fp8"):
        return torch.float8_e4m3fn
    return None if name == "auto" else getattr(torch, name)
