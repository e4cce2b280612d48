"""Divides the flags and the memory of one `tailrace serve` among its models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tailrace_engine.settings import ALL_MEMORY, EngineSettings, MemoryShare
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError


class EnginePlan(NamedTuple):
    checkpoint: Checkpoint
    settings: EngineSettings
    share: MemoryShare = ALL_MEMORY


def plan_engines(checkpoints: Sequence[Checkpoint], settings: EngineSettings) -> list[EnginePlan]:
    """Return them in the order of loading. Those with a KV pool come last, to take what is left."""
    generators = [checkpoint for checkpoint in checkpoints if checkpoint.generates]
    if len(checkpoints) == 1 or not generators:
        return [EnginePlan(checkpoint, settings) for checkpoint in checkpoints]
    if len(generators) > 1 and settings.lora_modules:
        raise StartupError("--lora-modules needs a single model that generates: run each apart")
    if len(generators) > 1 and settings.speculation and settings.speculation.model:
        raise StartupError("a draft model needs a single model that generates: run each apart")

    # Beside a model that generates, the flags that describe a model are that one's.
    common = EngineSettings(
        backend=settings.backend,
        device_ids=settings.device_ids,
        threads=settings.threads,
        step_timeout=settings.step_timeout,
    )
    plans = [
        EnginePlan(checkpoint, common) for checkpoint in checkpoints if not checkpoint.generates
    ]
    if settings.kv_cache_memory_bytes:
        pool_bytes = max(1, settings.kv_cache_memory_bytes // len(generators))
        settings = replace(settings, kv_cache_memory_bytes=pool_bytes)
    for index, checkpoint in enumerate(generators):
        later = generators[index + 1 :]
        share = MemoryShare(
            has_neighbours=True,
            num_pools=len(generators),
            num_later_pools=len(later),
            later_weight_bytes=sum(
                path.stat().st_size for each in later for path in each.weight_files()
            ),
        )
        plans.append(EnginePlan(checkpoint, settings, share))
    return plans
