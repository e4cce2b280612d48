"""Starts an engine for a checkpoint without importing torch into the worker's process."""

from dataclasses import dataclass, replace

from prometheus_client import CollectorRegistry

from tailrace_engine.card import draft_card
from tailrace_engine.messages import Capacity, Loop
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker import EngineWorker
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelCoreFactory:
    checkpoint: Checkpoint
    settings: EngineSettings

    def __call__(self, previous: Capacity | None) -> tuple[Loop, Capacity]:
        from tailrace_engine.startup import build_core

        settings = self.settings
        if previous and previous.num_blocks:
            # Sizing afresh could shrink the context under requests that were already accepted.
            tokens = previous.num_blocks * previous.block_size
            settings = replace(settings, kv_cache_memory_bytes=tokens * previous.kv_bytes_per_token)
        return build_core(self.checkpoint, settings)


def launch(
    bus: EngineBus,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    registry: CollectorRegistry | None = None,
) -> EngineWorker:
    draft = draft_card(checkpoint, settings)
    return EngineWorker(bus, ModelCoreFactory(checkpoint, settings), draft, settings, registry)
