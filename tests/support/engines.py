"""Drives runners and cores directly."""

import random
from collections import Counter, defaultdict

import torch

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import Sampling
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.plan import BlockTableUpdate, Chunk, NewRequest, StepPlan
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig


def random_tokens(count, vocab, seed=0):
    return random.Random(seed).choices(range(vocab), k=count)


def all_logits(model, tokens, chunk=37, kv_dtype=torch.float32, adapter=0, **options):
    """Logits at every position, computed in chunks over shuffled blocks in a pool full of NaN."""
    limits = SchedulerConfig(len(tokens) // 16 + 4, 16, 2, chunk)
    runner = ModelRunner(model, limits, len(tokens) + 1, kv_dtype, **options)
    for cache in runner.caches:
        cache.blocks.fill_(torch.nan)
    blocks = random.Random(0).sample(range(limits.num_blocks), -(-len(tokens) // 16))
    plan = StepPlan(
        [NewRequest(1, tokens, len(tokens), Sampling(1, adapter=adapter))],
        [BlockTableUpdate(1, 0, blocks)],
    )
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
        self.seeds, self.logits = {}, defaultdict(list)

    def forward(self, plan):
        logits = super().forward(plan)
        self.seeds.update((each.row, each.sampling.seed) for each in plan.new_requests)
        for index, chunk in enumerate(c for c in plan.chunks if c.num_logits):
            self.logits[self.seeds[chunk.row], chunk.start + chunk.size].append(
                logits[index].clone()
            )
        return logits


def make_core(model, limits, kv_dtype=torch.float16, overlap=0, **options):
    runner = RecordingRunner(model, limits, 512, kv_dtype, **options)
    return EngineCore(Scheduler(limits), runner, overlap)


def audit_blocks(scheduler):
    held = Counter(block for request in scheduler.running for block in request.seat.blocks)
    assert scheduler.pool.num_used == len(held)
    assert {block: n for block, n in enumerate(scheduler.pool._references) if n} == held


def generate(core, adds):
    tokens = {add.id: [] for add in adds}
    while adds or core.busy:
        for output in core.step(adds).outputs:
            tokens[output.id] += output.tokens
        adds = []
    return tokens
