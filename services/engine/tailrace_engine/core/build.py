"""Builds a core: picks the back end, loads the model, and puts a scheduler in front of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tailrace_engine.core.devices import select_gpus
from tailrace_engine.core.loop import EngineCore
from tailrace_engine.core.speculation_setup import (
    about_the_draft,
    build_draft_runner,
    build_proposer,
    draft_settings,
    find_draft,
)
from tailrace_engine.core.store_setup import open_store, run_probe, touch_first_blocks
from tailrace_engine.core.tensor_parallel import Leader
from tailrace_engine.core.vision_setup import NO_VISION, find_vision
from tailrace_engine.kv_cache import system_limits
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import EngineInfo, Loop
from tailrace_engine.models.base import Model
from tailrace_engine.models.config import raw_config
from tailrace_engine.models.loader import check_fits, checked_config, load_model
from tailrace_engine.models.registry import is_served
from tailrace_engine.runner import gpu_memory
from tailrace_engine.runner.builder import RunnerBuilder, Runners
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.settings import ALL_MEMORY, EngineSettings, MemoryShare
from tailrace_engine.speculative_config import refusal
from tailrace_engine.structured.constraints import Constraints
from tailrace_engine.structured.grammars import GrammarCompiler
from tailrace_kernels.backends import load_ops, resolve
from tailrace_kernels.gpu.card import MIN_ARCH_FOR_FP8, Card
from tailrace_kernels.ops import BackendError, Ops
from tailrace_kernels.reference import ReferenceOps
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError


def build_core(
    checkpoint: Checkpoint, settings: EngineSettings, share: MemoryShare = ALL_MEMORY
) -> tuple[Loop, EngineInfo]:
    select_gpus(settings, share.replica)
    if not checkpoint.generates:
        return build_pooling_loop(checkpoint, settings)

    on_gpu = resolve(settings.backend) == "triton" and torch.cuda.is_available()
    speculation = settings.speculation
    draft = find_draft(checkpoint, speculation) if speculation and speculation.model else None
    runner: ModelRunner | Leader
    if settings.tensor_parallel_size == 1:
        runner, info, draft_runner, encoder = build_runner(
            checkpoint, settings, Shard(), share, draft
        )
    else:
        runner = start_ranks(checkpoint, settings, share, draft, on_gpu=on_gpu)
        info = runner.info
        draft_runner = runner.draft
        encoder = runner.encoder

    proposer = build_proposer(speculation, runner, info, draft_runner) if speculation else None
    constraints = Constraints(GrammarCompiler(checkpoint, info.vocab_size), info.vocab_size)
    scheduler = Scheduler(runner.config, encoder)
    if settings.has_kv_store:
        probe = run_probe(runner, runner.config, info)
        store = open_store(checkpoint, settings, runner.config, probe, on_gpu=on_gpu)
        if not on_gpu:
            touch_first_blocks(runner, runner.config, probe.block_bytes)
        scheduler.connect(store, probe.seconds_per_token)
    overlap = 1 if on_gpu else 0
    return EngineCore(scheduler, runner, overlap, constraints, proposer), info


def build_pooling_loop(checkpoint: Checkpoint, settings: EngineSettings) -> tuple[Loop, EngineInfo]:
    # These import Transformers' model classes, which takes seconds.
    from tailrace_engine.pooling.classifier import Classifier
    from tailrace_engine.pooling.embedder import Embedder
    from tailrace_engine.pooling.loop import PoolingLoop

    torch.set_num_threads(count_threads(settings))
    on_gpu = settings.backend in ("auto", "triton") and torch.cuda.is_available()
    dtype = torch_dtype(settings.dtype) or torch.float32
    make_pooler = Classifier if checkpoint.task == "classify" else Embedder
    with explain_failures():
        loop = PoolingLoop(make_pooler(checkpoint, dtype, "cuda" if on_gpu else "cpu"), settings)
    return loop, loop.info


def start_ranks(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    share: MemoryShare,
    draft: Checkpoint | None,
    *,
    on_gpu: bool,
) -> Leader:
    size = settings.tensor_parallel_size
    shard = Shard(0, size)
    if uses_transformers(checkpoint, settings):
        shard.refuse("a model that runs on Transformers' code")
    _, footprint = checked_config(checkpoint, settings.max_model_len, shard, settings.quantization)
    if on_gpu:
        gpu_memory.check_count(size)
    else:  # the ranks share one memory
        dtype = torch_dtype(settings.dtype) or torch.bfloat16
        check_fits(size * footprint.weight_bytes(dtype), torch.device("cpu"))
    checkpoint.weight_files()  # downloads them once, before every rank would
    build = partial(build_runner, checkpoint, settings, share=share, draft=draft)
    return Leader(build, size, "nccl" if on_gpu else "gloo")


def build_runner(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    shard: Shard,
    share: MemoryShare = ALL_MEMORY,
    draft: Checkpoint | None = None,
) -> Runners:
    threads = count_threads(settings)
    with explain_failures():
        ops = build_ops(settings, threads, shard.rank)
        dtype, kv_dtype = choose_dtypes(checkpoint, settings, ops)
        gpu_free_at_start = torch.cuda.mem_get_info()[0] if ops.device.type == "cuda" else None
        torch.set_num_threads(threads)
        vision = NO_VISION
        if not uses_transformers(checkpoint, settings):
            vision = find_vision(checkpoint, settings, shard)
        model = build_model(checkpoint, settings, ops, dtype, shard, vision.modules)
        encoder = vision.load(ops, dtype) if shard.rank == 0 else None
        # The tower and the draft come first, because the pool takes all that is left of a GPU.
        draft_runner = load_draft(draft, settings, model) if draft and shard.rank == 0 else None
        if not isinstance(ops, ReferenceOps):
            torch.set_num_threads(1)  # torch's threads would spin against the kernels' own
        builder = RunnerBuilder(model, kv_dtype, settings, gpu_free_at_start, share, vision.spec)
        return builder.build()._replace(draft=draft_runner, encoder=encoder)


def load_draft(draft: Checkpoint, settings: EngineSettings, target: Model) -> Runners:
    """The two models share one back end, and so its threads."""
    assert settings.speculation
    with about_the_draft():
        settings = draft_settings(settings, settings.speculation)
        dtype, kv_dtype = choose_dtypes(draft, settings, target.ops)
        model = build_model(draft, settings, target.ops, dtype, Shard())
        return build_draft_runner(model, kv_dtype, settings, target.max_positions)


def count_threads(settings: EngineSettings) -> int:
    num_processes = settings.data_parallel_size * settings.tensor_parallel_size
    return settings.threads or max(1, system_limits.available_cores() // num_processes)


@contextmanager
def explain_failures() -> Iterator[None]:
    """Turn what the back end or the GPU cannot do into a start-up error of one line."""
    try:
        with gpu_memory.explain_out_of_memory():
            yield
    except BackendError as error:
        raise StartupError(str(error)) from error


def build_ops(settings: EngineSettings, threads: int, rank: int) -> Ops[Any]:
    try:
        return load_ops(
            settings.backend,
            threads,
            rank,
            deterministic=settings.deterministic,
            attention_library=settings.attention_library,
        )
    except ImportError as error:
        raise StartupError(f"--backend {settings.backend}: {error}") from error


def uses_transformers(checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    if settings.model_impl == "auto":
        return not is_served(str(raw_config(checkpoint).get("model_type")))
    return settings.model_impl == "transformers"


def build_model(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    ops: Ops[Any],
    dtype: torch.dtype | None,
    shard: Shard,
    tower_modules: Sequence[str] = (),
) -> Model:
    with_mtp_head = bool(settings.speculation and settings.speculation.method == "mtp")
    if uses_transformers(checkpoint, settings):
        if with_mtp_head:
            raise refusal("the method mtp is not supported on Transformers' code")
        # This imports Transformers' model classes, which takes seconds.
        from tailrace_engine.fallback.loader import load_transformers_model

        return load_transformers_model(checkpoint, ops, dtype, settings)
    return load_model(
        checkpoint,
        ops,
        dtype,
        settings.max_model_len,
        shard=shard,
        adapters=list(settings.adapters.values()),
        quantization=settings.quantization,
        cache_bytes=settings.weight_cache_bytes,
        with_mtp_head=with_mtp_head,
        tower_modules=tower_modules,
    )


def choose_dtypes(
    checkpoint: Checkpoint, settings: EngineSettings, ops: Ops[Any]
) -> tuple[torch.dtype | None, torch.dtype]:
    """Return the type of the weights, or None to keep the checkpoint's, and of the KV cache."""
    dtype = torch_dtype(settings.dtype)
    kv_dtype = torch_dtype(settings.kv_cache_dtype)
    if ops.device.type == "cuda":
        raw = raw_config(checkpoint)
        keys = (raw.get("text_config") or {}) | raw
        stored = keys.get("dtype") or keys.get("torch_dtype")
        dtype = dtype or (torch.bfloat16 if stored == "bfloat16" else torch.float16)
        kv_dtype = kv_dtype or dtype
        if kv_dtype == torch.float8_e4m3fn:
            Card.of(ops.device).require(MIN_ARCH_FOR_FP8, "--kv-cache-dtype fp8", "use auto")
    kv_dtype = kv_dtype or torch.float16
    if kv_dtype not in ops.kv_dtypes:
        raise StartupError(
            f"--kv-cache-dtype {settings.kv_cache_dtype} needs a GPU: use float16 on a CPU"
        )
    return dtype, kv_dtype


def torch_dtype(name: str) -> torch.dtype | None:
    if name.startswith("fp8"):
        return torch.float8_e4m3fn
    return None if name == "auto" else getattr(torch, name)
