"""Starts an engine for a checkpoint without importing torch into the worker's process."""

import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, cast

from prometheus_client import CollectorRegistry

from tailrace_engine.messages import EngineInfo, Loop
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.fingerprint import fingerprints
from tailrace_engine.worker.model_card import draft_card
from tailrace_engine.worker.worker import EngineWorker
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.checkpoint import Checkpoint


@dataclass(frozen=True)
class ModelCoreFactory:
    checkpoint: Checkpoint
    settings: EngineSettings

    def __call__(self, previous: EngineInfo | None) -> tuple[Loop, EngineInfo]:
        if not (self.checkpoint.embeds or self.checkpoint.trust_remote_code):
            import_transformers_alone()
        from tailrace_engine.core.build import build_core

        settings = self.settings
        if previous and previous.num_blocks:
            # Sizing afresh could shrink the context under requests that were already accepted.
            tokens = previous.num_blocks * previous.block_size
            settings = replace(settings, kv_cache_memory_bytes=tokens * previous.kv_bytes_per_token)
        return build_core(self.checkpoint, settings)


def import_transformers_alone() -> None:
    """A decoder needs only its configs and tokenizers. If it finds torch, it loads much more."""
    if "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
        sys.modules["torch"] = cast(Any, None)
        try:
            import_module("transformers")  # which looks for torch once
        finally:
            del sys.modules["torch"]


def launch(
    bus: EngineBus,
    checkpoint: Checkpoint,
    settings: EngineSettings,
    registry: CollectorRegistry | None = None,
) -> EngineWorker:
    draft = draft_card(checkpoint, settings)
    build = ModelCoreFactory(checkpoint, settings)
    identify = partial(fingerprints, checkpoint, settings)
    return EngineWorker(bus, build, draft, settings, registry, identify)
