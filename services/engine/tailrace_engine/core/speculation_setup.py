"""Finds and checks a draft model, and builds the proposer that --speculative-config asks for."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from tailrace_engine.core.tensor_parallel import Leader
from tailrace_engine.kv_cache import system_limits
from tailrace_engine.messages import EngineInfo, Sampling
from tailrace_engine.models.base import Model
from tailrace_engine.models.config import raw_config
from tailrace_engine.runner.builder import RunnerBuilder, Runners
from tailrace_engine.runner.cache_tensors import layout_of
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.plan import Chunk, NewRequest, Place, StepPlan
from tailrace_engine.settings import ALL_MEMORY, EngineSettings
from tailrace_engine.speculation.adaptive import AdaptiveProposer
from tailrace_engine.speculation.costs import SIZES, Costs, time_step
from tailrace_engine.speculation.draft_model import DraftLimits, DraftModel
from tailrace_engine.speculation.mtp import MtpDrafter
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.speculation.proposer import Proposer
from tailrace_engine.speculative_config import SpeculativeConfig, refusal
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings

DRAFT_POOL_SHARE = 0.1  # of the memory that is free once both models have loaded
# Drafts are taken to save this share of a request's remaining time, when deciding to catch up.
EXPECTED_SAVING = 0.25


@contextmanager
def about_the_draft() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise refusal(f"the draft model: {error}") from error


def find_draft(target: Checkpoint, config: SpeculativeConfig) -> Checkpoint:
    """Refuse one whose token ids mean something else than the target's."""
    settings = ModelSettings(
        revision=config.revision,
        download_dir=target.hub.cache_dir,
        hf_token=target.hub.token,
        load_format="dummy" if target.is_dummy else "auto",
        trust_remote_code=target.trust_remote_code,
        runner="generate",
    )
    vocabulary = target.load_tokenizer().get_vocab()
    with about_the_draft():
        draft = Checkpoint.find(config.model, settings)
        draft_vocabulary = draft.load_tokenizer().get_vocab()
    problem = f"{draft.source} has another vocabulary than {target.source}"
    advice = "choose a draft model with the same tokenizer"
    different = vocabulary.items() ^ draft_vocabulary.items()
    if different:
        first = min(token_id for _, token_id in different)
        raise refusal(f"{problem}, from token {first} on: {advice}")
    if 0 < vocab_size_of(draft) < min(len(vocabulary), vocab_size_of(target)):
        raise refusal(f"{problem}, of only {vocab_size_of(draft)} tokens: {advice}")
    return draft


def vocab_size_of(checkpoint: Checkpoint) -> int:
    raw = raw_config(checkpoint)
    return int((raw.get("text_config") or raw).get("vocab_size") or 0)


def draft_settings(settings: EngineSettings, config: SpeculativeConfig) -> EngineSettings:
    """The flags that describe the machine apply to both models, and the others to the target."""
    return replace(
        settings,
        quantization=config.quantization,
        max_model_len=config.max_model_len,
        kv_cache_memory_bytes=config.kv_cache_memory_bytes,
        num_gpu_blocks_override=None,
        max_num_seqs=min(settings.max_num_seqs, config.disable_by_batch_size),
        enable_chunked_prefill=True,
        lora_modules=(),
        model_impl="auto",
        speculative_config=None,
    )


def build_draft_runner(
    model: Model, kv_dtype: torch.dtype, settings: EngineSettings, target_context: int
) -> Runners:
    """By default its pool holds a whole context for each row, within a share of the memory."""
    on_gpu = model.ops.device.type == "cuda"
    free_bytes = torch.cuda.mem_get_info()[0] if on_gpu else system_limits.available_memory()
    if not settings.kv_cache_memory_bytes:
        layout = layout_of(model, settings.block_size)
        context = min(target_context, model.max_positions)
        blocks_per_row = layout.blocks_per_state(kv_dtype.itemsize) + layout.peak_blocks(
            model.max_positions if settings.max_model_len else context,
            block_size=settings.block_size,
            chunk_size=context,
        )
        needed = settings.max_num_seqs * blocks_per_row * layout.block_bytes(kv_dtype.itemsize)
        pool_bytes = min(needed, int(free_bytes * DRAFT_POOL_SHARE))
        settings = replace(settings, kv_cache_memory_bytes=pool_bytes)
    gpu_free = free_bytes if on_gpu else None
    return RunnerBuilder(model, kv_dtype, settings, gpu_free, ALL_MEMORY).build()


def build_proposer(
    config: SpeculativeConfig, runner: ModelRunner | Leader, info: EngineInfo, draft: Runners | None
) -> Proposer:
    """It times a few steps, so nothing may be cached yet."""
    if config.method == "ngram":
        return NgramProposer(config)
    step_costs = Costs.measure(partial(time_step, runner), max_step(info))
    if draft is None:
        max_requests = min(max_step(info), runner.config.max_num_seqs)
        guess_costs = Costs.measure(partial(time_head, runner), max_requests)
        return AdaptiveProposer(config, MtpDrafter(runner), step_costs, guess_costs)

    guess_costs = Costs.measure(partial(time_step, draft.runner), max_step(draft.info))
    seconds_per_token = guess_costs.of(SIZES[-1]) / SIZES[-1]
    limits = DraftLimits(draft.info.max_model_len, draft.info.vocab_size, info.vocab_size)
    if config.adaptive:
        saved_per_output = EXPECTED_SAVING * step_costs.of(1)
        limits = limits._replace(lag_per_output=saved_per_output / seconds_per_token)
    drafter = DraftModel(draft.runner, draft.runner.config, limits)
    return AdaptiveProposer(config, drafter, step_costs, guess_costs)


def max_step(info: EngineInfo) -> int:
    return min(info.max_num_batched_tokens, info.max_model_len - 1, info.vocab_size)


def time_head(runner: ModelRunner | Leader, num_requests: int) -> float:
    rows = range(num_requests)
    plan = StepPlan(
        new_requests=[NewRequest(row, [row], 1, Sampling(max_tokens=1)) for row in rows],
        chunks=[Chunk(row, 0, size=1, num_logits=1) for row in rows],
    )
    runner.sample(plan, runner.forward(plan), {})()
    began = time.perf_counter()
    runner.guess([Place(row, 0) for row in rows])
    return time.perf_counter() - began
