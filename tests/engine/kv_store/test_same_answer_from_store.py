"""What comes from the store has the bits that computing would give."""

import random
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.runner.cache_tensors import layout_of
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_kernels.cpu import CpuOps
from tests.support.checkpoints import find, save
from tests.support.engines import answers, audit_blocks, make_core, random_tokens
from tests.support.families import VOCAB
from tests.support.stores import connect_folder, drain

ROOMY = SchedulerConfig(num_blocks=400, block_size=16, max_num_seqs=4, max_num_batched_tokens=48)
ALONE = replace(ROOMY, max_num_seqs=1, prefix_caching=False)
FAMILIES = "qwen3", "qwen3.5", "gemma4-shared-kv", "nemotron-h", "deepseek-v3"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return cache(lambda name: load_model(find(save(tmp_path_factory.mktemp("m"), name)), CpuOps(1)))


def stored_core(model, folder, config=ROOMY, overlap=0):
    core = make_core(model, config, overlap=overlap)
    connect_folder(core, folder, VOCAB)
    return core


def sampling(rng):
    return Sampling(
        rng.randint(1, 30), temperature=rng.choice([0, 1]), seed=rng.getrandbits(30), logprobs=2
    )


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=5)
@given(seed=st.integers(), is_tight=st.booleans(), overlap=st.integers(0, 1))
def test_each_turn_at_a_new_engine_gives_the_same_tokens_and_logprobs(
    model_of, tmp_path_factory, family, seed, is_tight, overlap
):
    rng = random.Random(seed)
    model = model_of(family)
    folder = tmp_path_factory.mktemp("store")
    config = ROOMY
    if is_tight:
        layout = layout_of(model, 16)
        longest = layout.peak_blocks(240, block_size=16, chunk_size=48)
        config = replace(ROOMY, num_blocks=longest + 2 * layout.blocks_per_state(2))
    system = random_tokens(rng.randint(20, 40), VOCAB, seed)
    prompts = [system + random_tokens(rng.randint(1, 40), VOCAB, seed + i + 1) for i in range(4)]
    for turn in range(3):
        adds = [AddRequest(i, prompt, sampling(rng)) for i, prompt in enumerate(prompts)]
        want = answers(make_core(model, ALONE), adds)
        core = stored_core(model, folder, config, overlap)
        got = answers(core, adds)
        assert [each.output for each in got] == [each.output for each in want]
        assert not turn or got[0].num_cached_tokens >= 16
        audit_blocks(core.scheduler)
        drain(core)
        prompts = [
            add.prompt + each.tokens + random_tokens(rng.randint(1, 30), VOCAB, turn)
            for add, each in zip(adds, got, strict=True)
        ]


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_namespace_gets_no_hit_from_another(model_of, tmp_path, family):
    add = AddRequest(0, random_tokens(70, VOCAB), Sampling(1), namespace="ours")
    core = stored_core(model_of(family), tmp_path)
    answers(core, [add])
    drain(core)
    for namespace, hit in {"theirs": 0, "ours": 64, "": 0}.items():
        core = stored_core(model_of(family), tmp_path)
        [answer] = answers(core, [replace(add, namespace=namespace)])
        assert answer.num_cached_tokens == hit


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_request_that_moves_to_another_engine_computes_only_its_last_block(
    model_of, tmp_path, family
):
    model = model_of(family)
    add = AddRequest(0, random_tokens(70, VOCAB), Sampling(60, temperature=1))
    [whole] = answers(make_core(model, ALONE), [add])
    first = stored_core(model, tmp_path)
    tokens = [token for each in first.step([add]).outputs for token in each.tokens]
    while len(tokens) < 45:
        tokens += [token for each in first.step().outputs for token in each.tokens]
    drain(first)

    second = stored_core(model, tmp_path)
    step = second.step([replace(add, generated=tokens)])
    while not step.outputs:
        step = second.step()
    assert step.counts["store_hit_tokens"] == 112
    [rest] = answers(second, [])
    assert tokens + step.outputs[0].tokens + rest.tokens == whole.tokens


def test_a_preempted_request_loads_the_blocks_that_it_lost(model_of, tmp_path):
    core = stored_core(model_of("qwen3"), tmp_path, replace(ROOMY, num_blocks=10))
    adds = [AddRequest(i, random_tokens(40, VOCAB, i), Sampling(110)) for i in range(2)]
    num_loaded = 0
    while adds or core.busy:
        num_loaded += core.step(adds).counts.get("store_hit_tokens", 0)
        adds = []
    assert core.scheduler.num_preemptions == 1
    assert num_loaded >= 64
