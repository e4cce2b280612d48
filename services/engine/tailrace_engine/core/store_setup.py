"""Opens the KV store under an identity that only engines with the same results share."""

import json
import time
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tailrace_engine.fingerprint import fingerprints
from tailrace_engine.kv_cache import system_limits
from tailrace_engine.kv_cache.copies import BlockLoad, BlockSave
from tailrace_engine.kv_store.folder import Folder
from tailrace_engine.kv_store.store import KVStore
from tailrace_engine.messages import EngineInfo, Sampling
from tailrace_engine.models.config import raw_config
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import (
    BlockTableUpdate,
    Chunk,
    NewRequest,
    Runner,
    SamplerOutput,
    StepPlan,
)
from tailrace_engine.settings import EngineSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError

GPU_HOST_BYTES = 16 << 30
GPU_HOST_SHARE = 0.25  # of the available memory, for all of a model's engines
PROBE_TOKENS = 16
TOUCHED_BYTES = 128 << 20


class Probe(NamedTuple):
    digest: str
    block_bytes: int  # on all ranks together
    seconds_per_token: float


def open_store(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    config: SchedulerConfig,
    probe: Probe,
    *,
    on_gpu: bool,
) -> KVStore:
    folder = None
    if settings.kv_store:
        identity = [
            fingerprints(checkpoint, settings).base,
            raw_config(checkpoint),
            config.block_size,
            config.windows,
            settings.deterministic and on_gpu,
            probe.digest,
        ]
        folder = Folder(
            Path(settings.kv_store).expanduser().absolute(),
            sha256(json.dumps(identity, sort_keys=True, default=str).encode()).digest(),
            block_bytes=probe.block_bytes,
            max_bytes=settings.kv_store_bytes,
        )
        try:
            folder.create()
        except OSError as error:
            raise StartupError(f"--kv-store: cannot use {settings.kv_store}: {error}") from error
    host_bytes = choose_host_bytes(settings, probe.block_bytes, on_gpu=on_gpu)
    return KVStore(folder, block_bytes=probe.block_bytes, host_bytes=host_bytes)


def choose_host_bytes(settings: EngineSettings, block_bytes: int, *, on_gpu: bool) -> int:
    limit = settings.kv_store_host_bytes
    if not on_gpu:
        return limit or 0  # by default the page cache does that job
    if limit is None:
        available = system_limits.available_memory() // settings.data_parallel_size
        limit = min(GPU_HOST_BYTES, int(available * GPU_HOST_SHARE))
    pinned_bytes = 1 << (block_bytes - 1).bit_length()  # torch rounds each buffer up to that
    return limit // pinned_bytes * block_bytes


def run_probe(runner: Runner[Any], config: SchedulerConfig, info: EngineInfo) -> Probe:
    """Compute a fixed prompt and hash the results. Nothing may be cached yet.

    The hash differs whenever the data types, the layout, the ranks or the kernels' rounding do. So
    entries survive an upgrade that changes none of these, and no other.
    """
    size = min(
        PROBE_TOKENS, config.block_size, config.max_num_batched_tokens, info.max_model_len - 1
    )
    tokens = [(index + 1) * 7919 % info.vocab_size for index in range(size)]
    blocks = list(range(len(config.windows)))
    save = StepPlan(copies=[BlockSave(blocks)])
    zeros = [np.zeros_like(data) for data in run_plan(runner, save).saved]
    plan = StepPlan(
        new_requests=[NewRequest(0, tokens, size, Sampling(max_tokens=1, logprobs=1))],
        block_updates=[BlockTableUpdate(0, group, 0, [group]) for group in blocks],
        chunks=[Chunk(0, 0, size, num_logits=1)],
        copies=[BlockLoad(blocks, zeros)],  # the warm-up has written to them
    )
    began = time.perf_counter()
    logprobs = run_plan(runner, plan).logprobs
    seconds = time.perf_counter() - began

    digest = sha256(repr(logprobs[0][0].logprob).encode())
    for data in run_plan(runner, save).saved:
        digest.update(data)
    return Probe(digest.hexdigest(), zeros[0].nbytes, seconds / size)


def touch_first_blocks(runner: Runner[Any], config: SchedulerConfig, block_bytes: int) -> None:
    """A CPU's pool gets its memory at first use, which takes several times as long as a load."""
    blocks = list(range(min(config.num_blocks, TOUCHED_BYTES // block_bytes)))
    if blocks:
        zeros = np.zeros(block_bytes, np.uint8)
        run_plan(runner, StepPlan(copies=[BlockLoad(blocks, [zeros] * len(blocks))]))


def run_plan(runner: Runner[Any], plan: StepPlan) -> SamplerOutput:
    return runner.sample(plan, runner.forward(plan), {})()
