"""Gives a loaded model a KV pool of the right size, and a runner."""

import math

import torch

from tailrace_engine.kv_cache import system_limits
from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.kv_cache.sizing import size_pool, step_budget
from tailrace_engine.messages import EngineInfo
from tailrace_engine.models.base import Model
from tailrace_engine.runner import gpu_memory
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_engine.settings import EngineSettings
from tailrace_shared.errors import StartupError

KV_SHARE_OF_CPU_MEMORY = 0.25


class RunnerBuilder:
    def __init__(
        self,
        model: Model,
        kv_dtype: torch.dtype,
        settings: EngineSettings,
        gpu_free_at_start: int | None,
    ) -> None:
        """`gpu_free_at_start` is the free bytes before the model loaded, or None on a CPU."""
        self._model = model
        self._kv_dtype = kv_dtype
        self._settings = settings
        self._gpu_free_at_start = gpu_free_at_start
        self._on_gpu = gpu_free_at_start is not None
        self._layout = KVCacheLayout.of(model.cache_specs, model.max_positions)

    def build(self) -> tuple[ModelRunner, EngineInfo]:
        model = self._model
        block_bytes = self._block_bytes()
        num_blocks, max_model_len = size_pool(
            self._layout,
            self._settings,
            memory_bytes=self._pool_bytes(),
            block_bytes=block_bytes,
            max_positions=model.max_positions,
            on_gpu=self._on_gpu,
        )
        config = self._scheduler_config(num_blocks, max_model_len)
        try:
            runner = self._make_runner(config, max_model_len)
        except (OSError, OverflowError) as error:
            raise StartupError(
                f"cannot reserve the engine's buffers ({error}): lower --kv-cache-memory-bytes, "
                "--max-num-batched-tokens or --max-num-seqs"
            ) from error

        note = ""
        if max_model_len < model.max_positions:
            note = (
                f"The context is cut from {model.max_positions} to the {max_model_len} tokens that "
                "the KV pool holds; --kv-cache-memory-bytes raises it."
            )
        info = EngineInfo(
            backend=model.ops.description,
            vocab_size=model.vocab_size,
            max_model_len=max_model_len,
            max_num_batched_tokens=config.max_num_batched_tokens,
            kv_cache_bytes=num_blocks * block_bytes,
            kv_bytes_per_token=len(config.windows) * block_bytes // config.block_size,
            note=note,
        )
        return runner, info

    def _block_bytes(self) -> int:
        block_size = self._settings.block_size
        try:
            shapes = [
                self._model.ops.kv_block_shape(tensor.num_kv_heads, tensor.head_dim, block_size)
                for tensor in self._layout.tensors
            ]
        except ValueError as error:
            raise StartupError(f"--block-size: {error}") from error
        return sum(map(math.prod, shapes)) * self._kv_dtype.itemsize

    def _pool_bytes(self) -> int:
        """All ranks get the same number, because they share the scheduler's block ids."""
        model = self._model
        if self._settings.kv_cache_memory_bytes:
            return self._settings.kv_cache_memory_bytes
        if self._gpu_free_at_start is not None:
            config = self._scheduler_config(num_blocks=1, max_model_len=model.max_positions)
            return gpu_memory.measure_pool(
                model, self._make_runner, config, self._settings, self._gpu_free_at_start
            )
        share = system_limits.available_memory() * KV_SHARE_OF_CPU_MEMORY / model.shard.size
        return model.shard.min_over_ranks(int(share), model.ops.device)

    def _scheduler_config(self, num_blocks: int, max_model_len: int) -> SchedulerConfig:
        settings = self._settings
        return SchedulerConfig(
            num_blocks=num_blocks,
            block_size=settings.block_size,
            max_num_seqs=settings.max_num_seqs,
            max_num_batched_tokens=step_budget(settings, max_model_len, on_gpu=self._on_gpu),
            prefix_caching=settings.enable_prefix_caching,
            chunked_prefill=settings.enable_chunked_prefill,
            windows=self._layout.windows,
        )

    def _make_runner(self, config: SchedulerConfig, max_model_len: int) -> ModelRunner:
        return ModelRunner(
            self._model, config, max_model_len, self._kv_dtype, eager=self._settings.enforce_eager
        )
