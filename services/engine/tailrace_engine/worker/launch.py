"""Starts an engine for a checkpoint without importing torch into the worker's process."""

from dataclasses import dataclass, replace
from functools import partial

from prometheus_client import CollectorRegistry

from tailrace_engine.core.process import Child
from tailrace_engine.fingerprint import fingerprints
from tailrace_engine.messages import EngineInfo, Loop
from tailrace_engine.settings import ALL_MEMORY, EngineSettings, MemoryShare
from tailrace_engine.worker.model_card import draft_card
from tailrace_engine.worker.worker import EngineWorker
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelCoreFactory:
    checkpoint: Checkpoint
    settings: EngineSettings
    share: MemoryShare = ALL_MEMORY

    def __call__(self, previous: EngineInfo | None) -> tuple[Loop, EngineInfo]:
        # This runs in the core's process, the only one that may import torch.
        from tailrace_engine.core.build import build_core

        settings = self.settings
        if previous and previous.kv_cache_bytes:
            # Sizing afresh could shrink the context under requests that were already accepted.
            settings = replace(settings, kv_cache_memory_bytes=previous.kv_cache_bytes)
        return build_core(self.checkpoint, settings, self.share)


def launch(
    bus: EngineBus,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    registry: CollectorRegistry | None = None,
    share: MemoryShare = ALL_MEMORY,
    spare: Child | None = None,
) -> EngineWorker:
    draft = draft_card(checkpoint, settings)
    build = ModelCoreFactory(checkpoint, settings, share)
    read_fingerprints = partial(fingerprints, checkpoint, settings)
    return EngineWorker(bus, build, draft, settings, registry, read_fingerprints, spare)
