"""A runner with no tensors, whose tokens are right only if its paged cache was used rightly."""

import os
import time
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, product

import numpy as np

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_cache.copies import BlockLoad, BlockSave
from tailrace_engine.kv_cache.prefixes import STATES
from tailrace_engine.messages import EngineInfo, TokenLogprobs
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import SamplerOutput
from tailrace_engine.scheduler.scheduler import Scheduler

# A request with one of these seeds does this to the core when its third token is due.
CRASH_SEED = 666
HANG_SEED = 777
SLOT_BYTES = 16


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
    state = 0
    output = []
    for token in prompt:
        state = digest(state, token)
    while len(output) < sampling.max_tokens:
        output.append(allowed_token(state, sampling, len(output), vocab))
        if output[-1] in sampling.stop_token_ids:
            break
        state = digest(state, output[-1])
    return output


class FakeRunner:
    """A slot of the cache holds a digest of its token and all before it. Windows must be over 1."""

    def __init__(self, config, vocab, delay=0, audit=True):
        self.config = config
        self.vocab = vocab
        self.delay = delay
        self.audit = audit
        self.groups = range(len(config.windows))
        self.slots = {}
        self.states = {}  # by row, for a recurrent model: the digest of its computed tokens
        self.tokens = {}
        self.tables = {}
        self.requests = {}
        self.plans = []

    def slot(self, row, group, position):
        index, offset = divmod(position, self.config.block_size)
        block = self.tables[row][group][index]
        assert block < self.config.num_blocks, "the null block is in use"
        return block, offset

    def state_before(self, row, position):
        return self.slots[self.slot(row, 0, position - 1)][1] if position else 0

    def update(self, plan):
        assert sum(chunk.size for chunk in plan.chunks) <= self.config.max_num_batched_tokens
        assert len({chunk.row for chunk in plan.chunks}) == len(plan.chunks)
        for request in plan.new_requests:
            assert request.row < self.config.max_num_seqs
            self.tokens[request.row] = list(request.token_ids)
            self.requests[request.row] = request
            self.tables[request.row] = [[] for _ in self.groups]
        for row, start, ids in plan.drafts:
            self.tokens[row][start:] = ids
        for row, group, first, ids in plan.block_updates:
            self.tables[row][group][first : first + len(ids)] = ids
        self.saved = []
        for copy in plan.copies:
            self.copy(copy)

    def forward(self, plan):
        self.update(plan)
        if self.config.blocks_per_state:
            self.advance_states(plan)
        for row, start, size, _ in plan.chunks:
            assert size > 0
            for position in range(start, start + size):
                state = digest(self.state_before(row, position), self.tokens[row][position])
                for group in self.groups:
                    self.slots[self.slot(row, group, position)] = group, state
        if self.audit:
            self.plans.append(plan)
            self.check(plan)
        if self.delay:
            time.sleep(self.delay)

    def copy(self, copy):
        offsets = range(self.config.block_size)
        if isinstance(copy, BlockSave):
            for block in copy.blocks:
                slots = [self.slots[block, offset] for offset in offsets]
                self.saved.append(np.array(slots, np.int64).view(np.uint8).ravel())
        elif isinstance(copy, BlockLoad):
            for block, data in zip(*copy, strict=True):
                for offset, slot in enumerate(data.view(np.int64).reshape(-1, 2).tolist()):
                    self.slots[block, offset] = tuple(slot)
        else:
            self.copy_state(*copy)

    def copy_state(self, row, blocks, is_save):
        """A snapshot fills every slot of its blocks, so any other use of them shows."""
        assert len(blocks) == self.config.blocks_per_state
        slots = list(product(blocks, range(self.config.block_size)))
        if is_save:
            self.slots.update(dict.fromkeys(slots, (STATES, self.states[row])))
        else:
            [(kind, self.states[row])] = {self.slots[slot] for slot in slots}
            assert kind == STATES

    def advance_states(self, plan):
        draft_starts = {draft.row: draft.start for draft in plan.drafts}
        for row, start, size, _ in plan.chunks:
            state = self.states[row] if start else 0
            assert state == reduce(digest, self.tokens[row][:start], 0)
            end = draft_starts.get(row, start + size)
            self.states[row] = reduce(digest, self.tokens[row][start:end], state)

    def check(self, plan):
        """Each group's slots hold what the chunk attends to, and the null block is behind that."""
        updated = [(update.row, update.group) for update in plan.block_updates]
        assert len(updated) == len(set(updated))
        for row, start, size, _ in plan.chunks:
            states = list(accumulate(self.tokens[row][: start + size], digest, initial=0))[1:]
            for group, window in enumerate(self.config.windows):
                first = max(0, start - window + 1) if window else 0
                for position in range(first, start + size):
                    assert self.slots[self.slot(row, group, position)] == (group, states[position])
                behind = self.tables[row][group][: first // self.config.block_size]
                assert all(block == self.config.num_blocks for block in behind)

    def sample(self, plan, logits, masks):
        tokens = [
            [self.draw(row, start + size - i) for i in reversed(range(num_logits))]
            for row, start, size, num_logits in plan.chunks
        ]
        prompt_logprobs = {
            row: [TokenLogprobs(position, 1, [], []) for position in positions]
            for row, positions in plan.prompt_logprobs.items()
        }
        return partial(SamplerOutput, tokens, {}, prompt_logprobs, self.saved)

    def draw(self, row, length):
        request = self.requests[row]
        made = length - request.num_prompt_tokens
        if made == 2:
            if request.sampling.seed == CRASH_SEED:
                os._exit(1)
            if request.sampling.seed == HANG_SEED:
                time.sleep(60)
        token = allowed_token(self.state_before(row, length), request.sampling, made, self.vocab)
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
        config = SchedulerConfig(100_000, 16, self.max_num_seqs, 512)
        runner = FakeRunner(config, self.vocab, self.delay, audit=False)
        info = EngineInfo(
            "fake",
            self.vocab,
            self.max_model_len,
            config.max_num_batched_tokens,
            kv_cache_bytes=config.num_blocks * config.block_size,
            kv_bytes_per_token=1,
        )
        return EngineCore(Scheduler(config), runner), info


@dataclass(frozen=True)
class PacedCoreFactory:
    """A real model that is slow enough for a fault to land in the middle of a stream."""

    build: object
    delay: float

    def __call__(self, previous):
        core, info = self.build(previous)
        forward = core.runner.forward
        core.runner.forward = lambda plan: time.sleep(self.delay) or forward(plan)
        return core, info
