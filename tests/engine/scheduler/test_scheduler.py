"""The scheduler, the block pool and the loop, against a runner with no tensors."""

import math
import pickle
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from tailrace_engine.speculation.ngram import NgramProposer, SpeculativeConfig
from tests.support.engines import audit_blocks
from tests.support.fakes import FakeRunner, expected_output


def make(limits, vocab=1000, overlap=0, audit=True, drafts=False):
    drafter = NgramProposer(SpeculativeConfig(3, 3, 1)) if drafts else None
    return EngineCore(Scheduler(limits, drafter), FakeRunner(limits, vocab, audit=audit), overlap)


def random_request(rng, request_id, capacity):
    """Two tokens in all, so that prefixes are shared constantly."""
    prompt = rng.choices([0, 1], [4, 1], k=rng.randint(1, capacity - 1))
    stops = frozenset([1] if rng.random() < 0.3 else [])
    scores = rng.choice([None, None, 0])
    length = rng.randint(scores is None, capacity - len(prompt))
    sampling = Sampling(length, seed=request_id, stop_token_ids=stops, prompt_logprobs=scores)
    whole = expected_output(prompt, sampling, 2)
    head = whole[: rng.randint(0, len(whole))] if rng.random() < 0.2 else []
    add = AddRequest(
        request_id, prompt, sampling, head, rng.choice([0, 0, 1, -1]), rng.choice("aab")
    )
    return replace(add, tenant=rng.choice("xxyz"), is_job=rng.random() < 0.2), whole


@settings(max_examples=400)
@given(
    seed=st.integers(),
    num_blocks=st.integers(2, 12),
    block_size=st.integers(1, 4),
    seqs=st.integers(1, 6),
    budget=st.integers(1, 20),
    caching=st.booleans(),
    chunked=st.booleans(),
    mode=st.sampled_from([{}, {"overlap": 1}, {"drafts": True}]),
)
def test_random_traffic(seed, num_blocks, block_size, seqs, budget, caching, chunked, mode):
    rng, capacity = random.Random(seed), num_blocks * block_size
    budget = budget if chunked else max(budget, capacity)
    core = make(SchedulerConfig(num_blocks, block_size, seqs, budget, caching, chunked), 2, **mode)
    want, got, ends, unscored = {}, {}, Counter(), {}
    for turn in range(30 * 3 * capacity + 100):  # enough for each request alone, a token a step
        commands = []
        while len(want) < 30 and rng.random() < 0.4:
            add, want[add.id] = random_request(rng, len(want), capacity)
            got[add.id] = list(add.generated)
            is_scored = add.sampling.prompt_logprobs is not None and not add.generated
            unscored[add.id] = list(range(len(add.prompt) - 1)) if is_scored else []
            commands.append(add)
        if (live := sorted(core.scheduler.requests)) and rng.random() < 0.05:
            commands.append(AbortRequest(rng.choice(live)))
            ends[commands[-1].id] += 1
        for output in core.step(commands).outputs:
            assert not ends[output.id]
            got[output.id] += output.tokens
            assert got[output.id] == want[output.id][: len(got[output.id])]
            for each in output.prompt_scores:
                assert each.logprob == unscored[output.id].pop(0)
            assert not (output.tokens and unscored[output.id])
            is_whole = got[output.id] == want[output.id] and not unscored[output.id]
            assert bool(output.finish) == is_whole
            ends[output.id] += bool(output.finish)
        audit_blocks(core.scheduler)
        if turn > 50 and len(want) == 30 and not core.busy:
            break
    assert ends == dict.fromkeys(range(30), 1)
    assert core.scheduler.pool.num_free == num_blocks


def test_a_big_request_is_not_starved_by_a_stream_of_small_ones():
    core = make(SchedulerConfig(10, 2, 4, 8))
    core.step([AddRequest(0, [1, 2], Sampling(6)), AddRequest(1, list(range(18)), Sampling(2))])
    finished = [
        output.id
        for i in range(2, 20)
        for output in core.step([AddRequest(i, [i], Sampling(4))]).outputs
        if output.finish
    ]
    assert finished[:2] == [0, 1]


def test_few_allocated_slots_go_unused():
    rng, sigma = random.Random(0), math.log(735 / 260) / 1.645
    lengths = [max(2, round(260 * rng.lognormvariate(0, sigma))) for _ in range(400)]
    adds = [
        AddRequest(i, rng.choices(range(1000), k=n // 2), Sampling(n - n // 2, seed=i + 1000))
        for i, n in enumerate(lengths)
    ]
    core, allocated, used = make(SchedulerConfig(4000, 16, 64, 512), audit=False), 0, 0
    while adds or core.busy:
        core.step(adds)
        adds = []
        allocated += 16 * core.scheduler.pool.num_used
        used += sum(request.seat.num_computed_tokens for request in core.scheduler.running)
    assert 0 < 1 - used / allocated < 0.04


def test_requests_that_arrive_together_compute_their_prefix_once():
    core = make(SchedulerConfig(100, 4, 8, 10))
    adds = [AddRequest(i, [*range(24), 100 + i], Sampling(1)) for i in range(5)]
    outputs = [output for turn in range(6) for output in core.step(adds * (not turn)).outputs]
    assert [output.num_cached_tokens for output in outputs] == [0, 24, 24, 24, 24]
    assert sum(chunk.size for plan in core.runner.plans for chunk in plan.chunks) == 24 + 5


def test_namespaces_share_nothing():
    core = make(SchedulerConfig(100, 4, 8, 100))
    adds = [
        AddRequest(i, list(range(9)), Sampling(1), namespace=salt) for i, salt in enumerate("aba")
    ]
    assert [output.num_cached_tokens for output in core.step(adds).outputs] == [0, 0, 8]


def test_a_long_prompt_does_not_stall_running_streams():
    core = make(SchedulerConfig(100, 4, 8, 10))
    core.step([AddRequest(0, [1], Sampling(50))])
    core.step([AddRequest(1, list(range(90)), Sampling(1))])
    assert all(core.step().outputs[0].id == 0 for _ in range(9))


def test_an_urgent_request_runs_in_the_next_step_and_displaces_the_least_urgent():
    for limits in (
        SchedulerConfig(100, 2, 2, 8),
        SchedulerConfig(4, 2, 8, 8),
    ):  # short of rows, then of blocks
        core = make(limits)
        core.step([AddRequest(i, [i, i, i], Sampling(5), priority=5) for i in range(50)])
        report = core.step([AddRequest(99, [9, 9], Sampling(1))])
        assert [output.id for output in report.outputs] == [99, 0]


def test_equal_priorities_do_not_preempt_each_other_for_a_seat():
    core, order = make(SchedulerConfig(100, 2, 1, 8)), defaultdict(int)
    for turn in range(12):
        for output in core.step([AddRequest(turn, [1], Sampling(3))]).outputs:
            order[output.id] += 1
    assert dict(order) == {0: 3, 1: 3, 2: 3, 3: 3}


def test_an_interactive_request_runs_in_the_next_step_behind_10_000_jobs():
    core = make(SchedulerConfig(100, 2, 4, 8))
    core.step(
        [
            AddRequest(i, [i], Sampling(50), priority=-9, tenant="a", is_job=True)
            for i in range(10_000)
        ]
    )
    assert (
        core.step([AddRequest(-1, [1, 2], Sampling(1), priority=9, tenant="b")]).outputs[0].id == -1
    )


@pytest.mark.parametrize("prompt", [[1], list(range(40))], ids=["decodes", "prefills"])
def test_a_tenants_urgent_flood_leaves_another_its_share(prompt):
    core = make(SchedulerConfig(1000, 4, 8, 16, prefix_caching=False))
    core.step(
        [
            AddRequest(i, prompt, Sampling(200 // len(prompt)), priority=-9, tenant="a")
            for i in range(500)
        ]
    )
    core.step([AddRequest(-i, [1], Sampling(200), tenant="b") for i in range(1, 50)])
    made = Counter(output.id < 0 for _ in range(100) for output in core.step().outputs)
    assert made[True] >= 0.9 * made[False]
    assert made[False] > 50


def test_speculation_backs_off_when_it_misses_or_the_batch_is_full():
    def drafted(count):
        core = make(SchedulerConfig(5000, 4, 64, 256), vocab=20, audit=False, drafts=True)
        core.runner.forward = lambda plan, real=core.runner.forward: real(
            plans.append(plan) or plan
        )
        plans = []
        core.step([AddRequest(i, list(range(20)), Sampling(300, seed=i)) for i in range(count)])
        while core.busy:
            core.step()
        return sum(len(plan.drafts) for plan in plans) / count

    assert 0 < drafted(1) < 300 / 4
    assert drafted(9) == 0


def test_a_plan_is_plain_data():
    core = make(SchedulerConfig(10, 2, 2, 8))
    core.step([AddRequest(0, [1, 2, 3], Sampling(2))])
    assert pickle.loads(pickle.dumps(core.runner.plans[0])) == core.runner.plans[0]


def test_eviction_takes_the_oldest_prefix_from_its_tail():
    pool = BlockPool(4)
    old, new = [pool.allocate(), pool.allocate()], [pool.allocate(), pool.allocate()]
    for block, name in zip(old + new, [b"a", b"ab", b"x", b"xy"], strict=True):
        pool.cache(block, name)
    pool.release(old)
    pool.release(new)
    assert pool.allocate() == old[1]
    assert pool.find_prefix([b"a", b"ab"]) == old[:1]
    assert pool.find_prefix([b"x", b"xy"]) == new


def test_an_empty_block_is_reused_before_new_memory_is_touched():
    pool = BlockPool(1000)
    pool.release([pool.allocate()])
    assert pool.allocate() == 0
