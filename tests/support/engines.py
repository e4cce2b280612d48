"""Drives runners and cores directly."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import torch

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_cache.layout import count_blocks
from tailrace_engine.messages import Sampling
from tailrace_engine.runner.cache_tensors import layout_of
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import BlockTableUpdate, Chunk, NewRequest, StepPlan
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.speculation.ngram import NgramProposer


def random_tokens(count, vocab, seed=0):
    return random.Random(seed).choices(range(vocab), k=count)


def for_model(config, model, kv_dtype):
    """Fill in the fields of a scheduler's config that the model's layers decide."""
    layout = layout_of(model, config.block_size)
    blocks_per_state = layout.blocks_per_state(kv_dtype.itemsize)
    return replace(config, windows=layout.windows, blocks_per_state=blocks_per_state)


def all_logits(model, tokens, chunk=37, kv_dtype=torch.float32, adapter=0, **options):
    """Logits at every position, computed in chunks over shuffled blocks in a pool full of NaN."""
    config = for_model(SchedulerConfig(0, 16, 2, chunk), model, kv_dtype)
    per_group = count_blocks(len(tokens), 16)
    config = replace(config, num_blocks=per_group * len(config.windows) + 3)
    runner = ModelRunner(model, config, len(tokens) + 1, kv_dtype, **options)
    for cache in runner.caches:
        getattr(cache, "blocks", cache).fill_(torch.nan)
    blocks = random.Random(0).sample(range(config.num_blocks), config.num_blocks)
    plan = StepPlan([NewRequest(1, tokens, len(tokens), Sampling(1, adapter=adapter))])
    for group in range(len(config.windows)):
        ids = blocks[group * per_group : (group + 1) * per_group]
        plan.block_updates.append(BlockTableUpdate(1, group, 0, ids))
    pieces = []
    for start in range(0, len(tokens), chunk):
        size = min(chunk, len(tokens) - start)
        plan.chunks = [Chunk(1, start, size, size)]
        pieces.append(runner.forward(plan).clone())
    return torch.cat(pieces)


class RecordingRunner(ModelRunner):
    """Keeps the logits of each (seed, position)."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.seeds = {}
        self.logits = defaultdict(list)

    def forward(self, plan):
        logits = super().forward(plan)
        self.seeds.update((each.row, each.sampling.seed) for each in plan.new_requests)
        index = 0
        for chunk in plan.chunks:
            if chunk.num_logits:  # only the first logits follow no draft
                position = chunk.start + chunk.size - chunk.num_logits + 1
                self.logits[self.seeds[chunk.row], position].append(logits[index].clone())
            index += chunk.num_logits
        return logits


def make_core(
    model, config, kv_dtype=torch.float16, overlap=0, speculation=None, max_len=512, **options
):
    config = for_model(config, model, kv_dtype)
    runner = RecordingRunner(model, config, max_len, kv_dtype, **options)
    proposer = speculation and NgramProposer(speculation)
    return EngineCore(Scheduler(config), runner, overlap, proposer=proposer)


def audit_blocks(scheduler):
    pool = scheduler.kv_cache.pool
    held = Counter()
    for request in scheduler.running:
        for table in request.allocation.blocks.tables:
            held.update(table.held)
    assert pool.num_used == len(held)
    assert {block: count for block, count in enumerate(pool._ref_counts) if count} == held
    # Every other block that was ever used is empty, cached, or part of a snapshot, and only once.
    free = list(pool._empty)
    for block in pool._evictable:
        free += pool._snapshots.get(block, [block])
    assert sorted([*free, *held]) == list(range(len(pool._ref_counts)))
    rows = [request.allocation.row for request in scheduler.running]
    assert sorted(rows + scheduler._free_rows) == list(range(scheduler.config.max_num_seqs))


def generate(core, adds):
    tokens = {add.id: [] for add in adds}
    while adds or core.busy:
        for output in core.step(adds).outputs:
            tokens[output.id] += output.tokens
        adds = []
    return tokens


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    num_cached_tokens: int = 0

    @property
    def output(self):
        return self.tokens, self.logprobs


def answers(core, adds, counts=None):
    """Return them in the order of their ids, and add the core's counts to `counts`."""
    by_id = defaultdict(Answer)
    while adds or core.busy:
        step = core.step(adds)
        adds = []
        if counts is not None:
            counts.update(step.counts)
        for output in step.outputs:
            assert not output.error
            by_id[output.id].tokens += output.tokens
            by_id[output.id].logprobs += output.logprobs
            by_id[output.id].num_cached_tokens = output.num_cached_tokens
    return [by_id[each] for each in sorted(by_id)]
