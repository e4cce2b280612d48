"""The scheduler and the loop, against a runner with no tensors."""

import math
import pickle
import random
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_cache.layout import peak_group_blocks
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.speculative_config import SpeculativeConfig
from tests.support.engines import audit_blocks
from tests.support.fakes import FakeRunner, expected_output
from tests.support.stores import SteppedStore


def make(config, vocab=1000, overlap=0, audit=True, drafts=False):
    proposer = NgramProposer(SpeculativeConfig(3, 3, 1)) if drafts else None
    runner = FakeRunner(config, vocab, audit=audit)
    return EngineCore(Scheduler(config), runner, overlap, proposer=proposer)


def random_request(rng, request_id, max_len):
    """Two tokens in all, so that prefixes are shared constantly."""
    prompt = rng.choices([0, 1], [4, 1], k=rng.randint(1, max_len - 1))
    stops = frozenset([1] if rng.random() < 0.3 else [])
    logprobs = rng.choice([None, None, 0])
    length = rng.randint(logprobs is None, max_len - len(prompt))
    sampling = Sampling(length, seed=request_id, stop_token_ids=stops, prompt_logprobs=logprobs)
    whole = expected_output(prompt, sampling, 2)
    head = whole[: rng.randint(0, len(whole))] if rng.random() < 0.2 else []
    add = AddRequest(
        request_id, prompt, sampling, head, rng.choice([0, 0, 1, -1]), rng.choice("aab")
    )
    return replace(add, tenant=rng.choice("xxyz"), is_job=rng.random() < 0.2), whole


@settings(max_examples=800)
@given(
    seed=st.integers(),
    blocks_per_request=st.integers(2, 12),
    block_size=st.integers(1, 4),
    windows=st.just([None]) | st.lists(st.none() | st.integers(2, 9), min_size=1, max_size=3),
    seqs=st.integers(1, 6),
    budget=st.integers(1, 20),
    caching=st.booleans(),
    chunked=st.booleans(),
    mode=st.sampled_from([{}, {"overlap": 1}, {"drafts": True}]),
    state=st.sampled_from([0, 0, 1, 3]),
    spare=st.sampled_from([0, 0, 2, 30]),
    stored_blocks=st.sampled_from([0, 0, 10, 1000]),
)
def test_random_traffic(
    seed,
    blocks_per_request,
    block_size,
    windows,
    seqs,
    budget,
    caching,
    chunked,
    mode,
    state,
    spare,
    stored_blocks,
):
    """Without `spare` blocks, the pool is as small as the longest request allows."""
    rng = random.Random(seed)
    max_len = blocks_per_request * block_size
    budget = budget if chunked else max(budget, max_len)
    num_blocks = spare + sum(
        peak_group_blocks(window, max_len, block_size=block_size, chunk_size=budget)
        for window in windows
    )
    config = SchedulerConfig(
        num_blocks, block_size, seqs, budget, caching, chunked, tuple(windows), state
    )
    core = make(config, vocab=2, **mode)
    store = SteppedStore(rng, stored_blocks)
    if caching and stored_blocks:
        core.scheduler.connect(store, seconds_per_token=1e6)
    want = {}
    got = {}
    pending_logprobs = {}
    ends = Counter()
    for number in range(30 * 5 * max_len + 100):  # enough for each request alone, a token a step
        commands = []
        while len(want) < 30 and rng.random() < 0.4:
            add, want[add.id] = random_request(rng, len(want), max_len)
            got[add.id] = list(add.generated)
            has_logprobs = add.sampling.prompt_logprobs is not None and not add.generated
            pending_logprobs[add.id] = list(range(len(add.prompt) - 1)) if has_logprobs else []
            commands.append(add)
        if core.scheduler.requests and rng.random() < 0.05:
            commands.append(AbortRequest(rng.choice(sorted(core.scheduler.requests))))
            ends[commands[-1].id] += 1
        store.step()
        for output in core.step(commands).outputs:
            assert not ends[output.id]
            got[output.id] += output.tokens
            assert got[output.id] == want[output.id][: len(got[output.id])]
            for index, each in enumerate(output.prompt_logprobs, output.prompt_logprobs_start):
                assert each.logprob == index == pending_logprobs[output.id].pop(0)
            assert not (output.tokens and pending_logprobs[output.id])
            is_whole = got[output.id] == want[output.id] and not pending_logprobs[output.id]
            assert bool(output.finish_reason) == is_whole
            ends[output.id] += is_whole
        audit_blocks(core.scheduler)
        if number > 50 and len(want) == 30 and not core.busy:
            break
    assert ends == dict.fromkeys(range(30), 1)
    assert core.scheduler.kv_cache.pool.num_free == num_blocks


def steps_to_finish(core, adds):
    core.step(adds)
    for count in range(1, 1000):
        if not core.busy:
            return count
        core.step()
    pytest.fail("the requests never end")


@pytest.mark.parametrize("overlap", [0, 1])
def test_tenants_that_preempt_each_other_in_turn_keep_their_tokens(overlap):
    """The prompts fill the pool, so each request's first token needs the other's blocks."""
    core = make(SchedulerConfig(4, 4, 2, 16, prefix_caching=False), overlap=overlap)
    adds = [AddRequest(i, [i] * 8, Sampling(8), tenant=tenant) for i, tenant in enumerate("xy")]
    assert steps_to_finish(core, adds) <= 20
    samples = sum(chunk.num_logits for plan in core.runner.plans for chunk in plan.chunks)
    assert core.scheduler.num_preemptions
    assert samples == 16


def test_a_prompt_is_not_admitted_into_the_blocks_that_a_running_one_still_needs():
    core = make(SchedulerConfig(10, 4, 4, 4, prefix_caching=False))
    adds = [AddRequest(i, [i] * 30, Sampling(1), tenant=tenant) for i, tenant in enumerate("xyz")]
    assert steps_to_finish(core, adds) == 3 * 8
    assert not core.scheduler.num_preemptions


def test_a_big_request_is_not_starved_by_a_stream_of_small_ones():
    core = make(SchedulerConfig(10, 2, 4, 8))
    core.step([AddRequest(0, [1, 2], Sampling(6)), AddRequest(1, list(range(18)), Sampling(2))])
    finished = [
        output.id
        for i in range(2, 20)
        for output in core.step([AddRequest(i, [i], Sampling(4))]).outputs
        if output.finish_reason
    ]
    assert finished[:2] == [0, 1]


def test_few_allocated_slots_go_unused():
    rng = random.Random(0)
    sigma = math.log(735 / 260) / 1.645  # a median of 260 tokens, and a 95th percentile of 735
    lengths = [max(2, round(260 * rng.lognormvariate(0, sigma))) for _ in range(400)]
    adds = [
        AddRequest(i, rng.choices(range(1000), k=n // 2), Sampling(n - n // 2, seed=i + 1000))
        for i, n in enumerate(lengths)
    ]
    core = make(SchedulerConfig(4000, 16, 64, 512), audit=False)
    allocated = 0
    used = 0
    while adds or core.busy:
        core.step(adds)
        adds = []
        allocated += 16 * core.scheduler.kv_cache.pool.num_used
        used += sum(request.allocation.num_computed_tokens for request in core.scheduler.running)
    assert 0 < 1 - used / allocated < 0.04


def test_requests_that_arrive_together_compute_their_prefix_once():
    core = make(SchedulerConfig(100, 4, 8, 10))
    adds = [AddRequest(i, [*range(24), 100 + i], Sampling(1)) for i in range(5)]
    outputs = core.step(adds).outputs
    while core.busy:
        outputs += core.step().outputs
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
    for config in (
        SchedulerConfig(100, 2, 2, 8),
        SchedulerConfig(4, 2, 8, 8),
    ):  # short of rows, then of blocks
        core = make(config)
        core.step([AddRequest(i, [i, i, i], Sampling(5), priority=5) for i in range(50)])
        step = core.step([AddRequest(99, [9, 9], Sampling(1))])
        assert [output.id for output in step.outputs] == [99, 0]


def test_equal_priorities_do_not_preempt_each_other_for_a_row():
    core = make(SchedulerConfig(100, 2, 1, 8))
    order = defaultdict(int)
    for number in range(12):
        for output in core.step([AddRequest(number, [1], Sampling(3))]).outputs:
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
