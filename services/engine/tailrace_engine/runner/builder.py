"""Gives a loaded model a KV pool of the right size, and a runner."""

from functools import partial
from typing import NamedTuple

import torch

from tailrace_engine.image_spec import ImageSpec
from tailrace_engine.kv_cache import system_limits
from tailrace_engine.kv_cache.sizing import PoolSize, size_pool, step_budget
from tailrace_engine.messages import EngineInfo
from tailrace_engine.models.base import Model
from tailrace_engine.runner import gpu_memory
from tailrace_engine.runner.cache_tensors import layout_of
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.runner.warm_up import warm_up
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import Encoder
from tailrace_engine.settings import EngineSettings, MemoryShare
from tailrace_shared.errors import StartupError

KV_SHARE_OF_CPU_MEMORY = 0.25


class Runners(NamedTuple):
    """One rank's runner, and on rank 0 any draft model's runner and any vision tower."""

    runner: ModelRunner
    info: EngineInfo
    draft: "Runners | None" = None
    encoder: Encoder | None = None


class RunnerBuilder:
    def __init__(
        self,
        model: Model,
        kv_dtype: torch.dtype,
        settings: EngineSettings,
        gpu_free_at_start: int | None,
        share: MemoryShare,
        images: ImageSpec | None = None,
    ) -> None:
        """`gpu_free_at_start` is the free bytes before the model loaded, or None on a CPU."""
        self._model = model
        self._kv_dtype = kv_dtype
        self._settings = settings
        self._gpu_free_at_start = gpu_free_at_start
        self._share = share
        self._images = images
        self._on_gpu = gpu_free_at_start is not None
        try:
            self._layout = layout_of(model, settings.block_size)
        except ValueError as error:
            raise StartupError(f"--block-size: {error}") from error

    def build(self) -> Runners:
        model = self._model
        size = size_pool(
            self._layout,
            self._settings,
            memory_bytes=self._pool_bytes(),
            itemsize=self._kv_dtype.itemsize,
            max_positions=model.max_positions,
            on_gpu=self._on_gpu,
            max_joint_span=self._images.max_joint_span if self._images else 0,
        )
        config = self._scheduler_config(size)
        try:
            runner = self._make_runner(config, size.max_model_len)
        except (OSError, OverflowError) as error:
            raise StartupError(
                f"cannot reserve the engine's buffers ({error}): lower --kv-cache-memory-bytes, "
                "--max-num-batched-tokens or --max-num-seqs"
            ) from error
        warm_up(runner, size.max_model_len, drafts=self._settings.max_draft_tokens)

        block_bytes = self._layout.block_bytes(self._kv_dtype.itemsize)
        state_bytes = config.blocks_per_state * block_bytes
        info = EngineInfo(
            backend=model.ops.description,
            vocab_size=model.vocab_size,
            max_model_len=size.max_model_len,
            max_num_batched_tokens=config.max_num_batched_tokens,
            kv_cache_bytes=size.num_blocks * block_bytes + size.max_num_seqs * state_bytes,
            kv_bytes_per_token=len(config.windows) * block_bytes // config.block_size,
            state_bytes=size.max_num_seqs * state_bytes,
            num_blocks=size.num_blocks,
            note=self._describe_cuts(size),
            reads_images=self._images is not None,
        )
        return Runners(runner, info)

    def _describe_cuts(self, size: PoolSize) -> str:
        notes = []
        if size.max_model_len < self._model.max_positions:
            notes.append(
                f"The context is cut from {self._model.max_positions} to the {size.max_model_len} "
                "tokens that the KV pool holds; --kv-cache-memory-bytes raises it."
            )
        if size.max_num_seqs < self._settings.max_num_seqs:
            notes.append(
                f"The KV pool has recurrent states for {size.max_num_seqs} requests at once, not "
                f"{self._settings.max_num_seqs}; --kv-cache-memory-bytes raises that."
            )
        return " ".join(notes)

    def _pool_bytes(self) -> int:
        """All ranks get the same number, because they share the scheduler's block ids."""
        model = self._model
        if self._settings.num_gpu_blocks_override:
            block_bytes = self._layout.block_bytes(self._kv_dtype.itemsize)
            return self._settings.num_gpu_blocks_override * block_bytes
        if self._settings.kv_cache_memory_bytes:
            return self._settings.kv_cache_memory_bytes
        if self._gpu_free_at_start is not None:
            smallest = PoolSize(1, model.max_positions, self._settings.max_num_seqs)
            config = self._scheduler_config(smallest)
            make_runner = partial(self._make_runner, share_states=True)
            return gpu_memory.measure_pool(
                model, make_runner, config, self._settings, self._gpu_free_at_start, self._share
            )
        for_all_pools = system_limits.available_memory() * KV_SHARE_OF_CPU_MEMORY
        num_pools = self._share.num_pools * self._settings.data_parallel_size
        own = for_all_pools / num_pools / model.shard.size
        return model.shard.min_over_ranks(int(own), model.ops.device)

    def _scheduler_config(self, size: PoolSize) -> SchedulerConfig:
        settings = self._settings
        return SchedulerConfig(
            num_blocks=size.num_blocks,
            block_size=settings.block_size,
            max_num_seqs=size.max_num_seqs,
            max_num_batched_tokens=step_budget(settings, size.max_model_len, on_gpu=self._on_gpu),
            prefix_caching=settings.enable_prefix_caching,
            chunked_prefill=settings.enable_chunked_prefill,
            windows=self._layout.windows,
            blocks_per_state=self._layout.blocks_per_state(self._kv_dtype.itemsize),
            images=self._images,
        )

    def _make_runner(
        self, config: SchedulerConfig, max_model_len: int, *, share_states: bool = False
    ) -> ModelRunner:
        return ModelRunner(
            self._model,
            config,
            max_model_len,
            self._kv_dtype,
            eager=self._settings.enforce_eager,
            share_states=share_states,
        )
