"""A runner with no tensors, whose tokens are right only if its paged cache was used rightly."""

import os
import time
from dataclasses import dataclass

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import EngineInfo, TokenLogprobs
from tailrace_engine.scheduler.plan import SamplerOutput
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig

# A request with one of these seeds does this to the core when its third token is due.
CRASH_SEED, HANG_SEED = 666, 777


def digest(state, token):
    return hash((state, token))


def next_token(state, seed, vocab):
    return hash((state, seed)) // 7 % vocab


def allowed_token(state, sampling, made, vocab):
    token = next_token(state, sampling.seed, vocab)
    while made < sampling.min_tokens and token in sampling.stop_token_ids:
        token = (token + 1) % vocab
    return token


def expected_output(prompt, sampling, vocab):
    """The oracle: no blocks, no batches."""
    state, output = 0, []
    for token in prompt:
        state = digest(state, token)
    while len(output) < sampling.max_tokens:
        output.append(allowed_token(state, sampling, len(output), vocab))
        if output[-1] in sampling.stop_token_ids:
            break
        state = digest(state, output[-1])
    return output


class FakeRunner:
    def __init__(self, limits, vocab, delay=0, audit=True):
        self.limits, self.vocab, self.delay, self.audit = limits, vocab, delay, audit
        self.slots, self.tokens, self.tables, self.admissions = {}, {}, {}, {}
        self.plans = []

    def slot(self, row, position):
        block, offset = divmod(position, self.limits.block_size)
        return self.tables[row][block], offset

    def state_before(self, row, position):
        return self.slots[self.slot(row, position - 1)] if position else 0

    def forward(self, plan):
        assert sum(chunk.size for chunk in plan.chunks) <= self.limits.max_num_batched_tokens
        assert len({chunk.row for chunk in plan.chunks}) == len(plan.chunks)
        for admission in plan.new_requests:
            assert admission.row < self.limits.max_num_seqs
            self.tokens[admission.row] = list(admission.token_ids)
            self.admissions[admission.row], self.tables[admission.row] = admission, []
        for row, start, ids in plan.drafts:
            self.tokens[row][start:] = ids
        for row, first, ids in plan.blocks:
            assert all(block < self.limits.num_blocks for block in ids)
            self.tables[row][first:] = ids
        for row, start, size, _ in plan.chunks:
            assert size > 0
            for at in range(start, start + size):
                self.slots[self.slot(row, at)] = digest(
                    self.state_before(row, at), self.tokens[row][at]
                )
        if self.audit:
            self.plans.append(plan)
            for row, start, size, _ in plan.chunks:
                state = 0
                for at in range(start + size):
                    state = digest(state, self.tokens[row][at])
                    assert self.slots[self.slot(row, at)] == state
        if self.delay:
            time.sleep(self.delay)

    def sample(self, plan, logits, masks):
        results = [
            SamplerOutput(
                [self.draw(row, start + size - i) for i in reversed(range(num_logits))],
                prompt_scores=[TokenLogprobs(at, 1, [], []) for at in plan.scored.get(row, ())],
            )
            for row, start, size, num_logits in plan.chunks
        ]
        return lambda: results

    def draw(self, row, length):
        admission = self.admissions[row]
        seed = admission.sampling.seed
        made = length - admission.num_prompt_tokens
        if made == 2:
            if seed == CRASH_SEED:
                os._exit(1)
            if seed == HANG_SEED:
                time.sleep(60)
        token = allowed_token(self.state_before(row, length), admission.sampling, made, self.vocab)
        self.tokens[row][length : length + 1] = [token]
        return token


@dataclass(frozen=True)
class FakeCoreFactory:
    """Builds a real core around a FakeRunner, in a process that starts in a blink."""

    vocab: int = 301
    delay: float = 0.001
    max_num_seqs: int = 64
    max_model_len: int = 8192

    def __call__(self, previous):
        limits = SchedulerConfig(100_000, 16, self.max_num_seqs, 512)
        runner = FakeRunner(limits, self.vocab, self.delay, audit=False)
        capacity = EngineInfo("fake", self.vocab, self.max_model_len, 512, limits.num_blocks, 16, 1)
        return EngineCore(Scheduler(limits), runner), capacity


@dataclass(frozen=True)
class PacedCoreFactory:
    """A real model that is slow enough for a fault to land in the middle of a stream."""

    build: object
    delay: float

    def __call__(self, previous):
        core, capacity = self.build(previous)
        forward = core.runner.forward
        core.runner.forward = lambda plan: time.sleep(self.delay) or forward(plan)
        return core, capacity
