"""The prefix cache of a recurrent model. FakeRunner checks each state that is used."""

import random
from dataclasses import replace

import pytest

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.kv_cache.sizing import size_pool
from tailrace_engine.kv_cache.spec import AttentionSpec, StateSpec
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.settings import EngineSettings
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.speculative_config import SpeculativeConfig
from tailrace_shared.errors import StartupError
from tests.support.engines import audit_blocks, generate, random_tokens
from tests.support.fakes import FakeRunner, expected_output

BLOCK = 16
CONFIG = SchedulerConfig(500, BLOCK, max_num_seqs=8, max_num_batched_tokens=50, blocks_per_state=5)
MODES = {
    "plain": {},
    "overlap": {"overlap": 1},
    "drafts": {"speculation": SpeculativeConfig(5, 3, 1), "vocab": 2},
}


def make(config=CONFIG, *, vocab=1000, overlap=0, speculation=None):
    proposer = speculation and NgramProposer(speculation)
    return EngineCore(Scheduler(config), FakeRunner(config, vocab), overlap, proposer=proposer)


def answer(core, prompt, length=1):
    """Return the answer, and how many tokens of the prompt were computed."""
    sampling = Sampling(length)
    first_plan = len(core.runner.plans)
    tokens = generate(core, [AddRequest(0, prompt, sampling)])[0]
    assert tokens == expected_output(prompt, sampling, core.runner.vocab)
    audit_blocks(core.scheduler)
    return tokens, len(prompt) - core.runner.plans[first_plan].chunks[0].start


@pytest.mark.parametrize("mode", MODES)
def test_each_turn_computes_again_at_most_two_blocks_of_the_last(mode):
    pick = random.Random(0)
    for seed in range(30):
        core = make(**MODES[mode])
        history = []
        for _ in range(4):
            message = random_tokens(pick.randint(1, 70), core.runner.vocab, seed)
            tokens, computed = answer(core, history + message, pick.randint(1, 70))
            assert computed - len(message) <= 2 * BLOCK
            history += message + tokens


@pytest.mark.parametrize("length", range(95, 113))
def test_a_turn_that_rewrites_the_answer_and_the_prompts_tail_still_hits(length):
    core = make()
    prompt = random_tokens(length, 1000)
    answer(core, prompt, 40)
    _, computed = answer(core, prompt[:-4] + [7] * 30)
    assert computed - 30 < BLOCK


@pytest.mark.parametrize("mode", MODES)
def test_a_shared_system_prompt_hits_from_the_third_request_on(mode):
    core = make(**MODES[mode])
    system = random_tokens(6 * BLOCK + 3, 1000)
    computed = [answer(core, system + [own] * 60, 20)[1] for own in range(5)]
    assert computed[2:] == [3 + 60] * 3


def test_requests_that_arrive_together_compute_their_prefix_at_most_twice():
    core = make(replace(CONFIG, max_num_batched_tokens=1000))
    system = random_tokens(6 * BLOCK, 1000)
    generate(core, [AddRequest(own, system + [own] * 40, Sampling(1)) for own in range(8)])
    computed = sum(chunk.size for plan in core.runner.plans for chunk in plan.chunks)
    assert computed == 2 * len(system) + 8 * 40


def test_a_long_answer_keeps_one_snapshot_and_not_one_for_each_block():
    core = make()
    answer(core, random_tokens(40, 1000), 20 * BLOCK)
    assert len(core.scheduler.kv_cache.pool._snapshots) == 2  # the prompt's and the answer's


def test_without_prefix_caching_no_state_is_copied():
    core = make(replace(CONFIG, prefix_caching=False))
    prompt = random_tokens(100, 1000)
    assert [answer(core, prompt, 40)[1] for _ in range(2)] == [100, 100]
    assert not any(plan.copies for plan in core.runner.plans)


def test_states_take_at_most_half_of_the_pool_and_leave_room_for_the_context():
    specs = [StateSpec(800), AttentionSpec(1, 5)]
    layout = KVCacheLayout.of(specs, 10_000, lambda spec: spec.values_per_token * BLOCK)
    assert (layout.block_bytes(2), layout.blocks_per_state(2)) == (320, 10)

    def size(num_blocks, **settings):
        return size_pool(
            layout,
            EngineSettings(**settings),
            memory_bytes=320 * num_blocks,
            itemsize=2,
            max_positions=10_000,
            on_gpu=False,
        )

    assert size(100) == (50, 50 * BLOCK, 5)
    assert size(100, max_num_seqs=2) == (80, 80 * BLOCK, 2)
    assert size(100, max_model_len=90 * BLOCK) == (90, 90 * BLOCK, 1)
    with pytest.raises(StartupError, match=f"raise --kv-cache-memory-bytes to {320 * 11}"):
        size(10)
