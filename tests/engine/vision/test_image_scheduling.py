"""Images beside other requests, and through preemption, cancels, faults, drafts and the store."""

import json
import random
import threading
from collections import Counter, defaultdict
from dataclasses import replace

import pytest
import torch

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.scheduler import image_queue
from tailrace_engine.settings import EngineSettings
from tailrace_engine.speculation.ngram import NgramProposer
from tailrace_engine.speculative_config import SpeculativeConfig
from tests.support import vision
from tests.support.checkpoints import find
from tests.support.engines import answers, audit_blocks
from tests.support.families import VOCAB
from tests.support.image_cores import ImageModel
from tests.support.processes import wait_for
from tests.support.stores import connect_folder, drain
from tests.support.vision import picture, user


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = "qwen3.5", "gemma3", "gemma4-unified", "idefics3"
    return {
        name: ImageModel(vision.save(tmp_path_factory.mktemp("vision"), name)) for name in names
    }


def random_add(rng, ours, number):
    parts = [rng.choice(["", "the mill race " * 3])]
    for _ in range(rng.choice([0, 1, 1, 2])):
        parts += [
            picture(rng.randrange(3), rng.choice([(70, 45), (30, 60)])),
            rng.choice(["", "a"]),
        ]
    add = ours.add([user(*parts, "the sea?" * rng.randrange(3))], number, max_tokens=20)
    sampling = replace(add.sampling, temperature=1, seed=number)
    return replace(add, sampling=sampling, priority=rng.randrange(3), tenant=rng.choice("ab"))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "gemma4-unified", "idefics3"])
def test_an_answer_survives_preemption_cancels_and_an_empty_encoder_cache(
    models, monkeypatch, name, seed
):
    ours = models[name]
    rng = random.Random(seed)
    adds = [random_add(rng, ours, number) for number in range(14)]
    plain = ours.core(512, prefix_caching=False)
    want = [answers(plain, [add])[0].output for add in adds]

    if seed:
        monkeypatch.setattr(image_queue, "CACHE_BYTES", 0)
        monkeypatch.setattr(image_queue, "MAX_READY_BYTES", 1)
    longest = max(len(add.prompt) for add in adds) + 20
    config = plain.scheduler.config
    num_blocks = len(config.windows) * (longest // 16 + 2) + 2 * config.blocks_per_state
    drafts = NgramProposer(SpeculativeConfig.parse('{"method": "ngram", "prompt_lookup_min": 1}'))
    core = ours.core(rng.choice([9, 40]), num_blocks=num_blocks, proposer=drafts if seed else None)
    waiting = adds[::-1]
    cancelled = set()
    got = defaultdict(lambda: ([], []))
    while waiting or core.busy:
        commands = [waiting.pop()] if waiting and rng.random() < 0.3 else []
        if core.scheduler.requests and len(cancelled) < 3 and rng.random() < 0.02:
            victim = rng.choice(list(core.scheduler.requests))
            cancelled.add(victim)
            commands.append(AbortRequest(victim))
        if core.scheduler.running and rng.random() < 0.03:
            core.scheduler._preempt(rng.choice(core.scheduler.running))
        for output in core.step(commands).outputs:
            got[output.id][0].extend(output.tokens)
            got[output.id][1].extend(output.logprobs)
        audit_blocks(core.scheduler)
    assert core.scheduler.num_preemptions
    for number in set(range(len(adds))) - cancelled:
        assert got[number] == want[number]
    assert not core.scheduler.images._held


def test_a_stream_gets_a_token_in_every_step_while_the_tower_runs(models):
    ours = models["idefics3"]
    core = ours.core(chunk=2)
    core.step([AddRequest(0, [5], Sampling(max_tokens=500))])
    commands = [ours.add([user(picture(0), "What?")], 1)]
    num_steps = 0
    counts = {}
    while "encoded_images" not in counts:
        step = core.step(commands)
        commands = []
        counts = step.counts
        job = core.scheduler.images._job
        if job:
            job.encoding.task._is_prepared.wait()
        assert [len(each.tokens) for each in step.outputs if each.id == 0] == [1]
        num_steps += 1
    assert num_steps > 3


def test_text_overtakes_an_image_and_samples_share_the_tower_and_the_prefix(models):
    ours = models["qwen3.5"]
    core = ours.core(chunk=8)
    add = ours.add([user(picture(0), "What?")])
    adds = [add, replace(add, id=1), AddRequest(2, [5], Sampling(max_tokens=1))]
    assert [each.id for each in core.step(adds).outputs] == [2]
    counts = Counter()
    first, second = answers(core, [], counts)
    assert counts["encoded_images"] == 1
    assert first.output == second.output
    assert second.num_cached_tokens >= 32


def test_a_namespace_has_its_own_encoder_cache(models):
    core = models["gemma3"].core(64)
    add = models["gemma3"].add([user(picture(0), "What?")])
    counts = Counter()
    for namespace in "a", "b", "a":
        answers(core, [replace(add, namespace=namespace)], counts)
    assert counts["encoded_images"] == 2


def test_an_image_too_large_for_the_encoder_cache_evicts_nothing(models, monkeypatch):
    ours = models["qwen3.5"]
    small = ours.add([user(picture(0, (30, 30)), "What?")])
    large = ours.add([user(picture(1, (90, 90)), "What?")])
    moved = ours.add([user("Look:", picture(0, (30, 30)), "What?")])
    bytes_per_token = 4 * ours.tower.family.width
    monkeypatch.setattr(
        image_queue, "CACHE_BYTES", large.images[0].num_tokens * bytes_per_token - 1
    )
    core = ours.core(64)
    counts = Counter()
    for add in small, large, moved:
        answers(core, [add], counts)
    assert counts["encoded_images"] == 2


def test_a_cancel_ends_the_towers_thread(models):
    before = threading.active_count()
    core = models["idefics3"].core(chunk=1)
    core.step([models["idefics3"].add([user(picture(0), "What?")])])
    assert core.scheduler.images.num_parked
    core.step([AbortRequest(0)])
    assert not core.busy
    wait_for(lambda: threading.active_count() <= before, 10)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma3", {"data": b"nonsense"}, "an image cannot be encoded: cannot identify"),
        ("qwen3.5", {"resizes": [(16, 16)]}, "it gives 4 tokens, not 40"),
        ("qwen3.5", {"columns": 7}, "whole rows"),
        ("gemma3", {"spans": [range(1, 40)]}, "at most 36 tokens"),
    ],
)
def test_a_bad_image_fails_its_request_alone(models, name, change, message):
    ours = models[name]
    good = ours.add([user(picture(0), "What?")], 1)
    bad = replace(good, id=0, images=[replace(good.images[0], digest=b"other", **change)])
    core = ours.core(64)
    outputs = core.step([bad, good]).outputs
    while core.busy:
        outputs += core.step().outputs
    [failure] = [each for each in outputs if each.id == 0]
    assert message in failure.error
    assert outputs[-1].finish_reason == "length"


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_the_store_spares_the_tower_after_a_restart(models, tmp_path, name):
    ours = models[name]
    long_question = "What is it that runs from the wheel to the river, and why does it?"
    adds = [ours.add([user(picture(seed), long_question)], seed) for seed in range(2)]
    want = answers(ours.core(64), adds)
    first = ours.core(64)
    connect_folder(first, tmp_path, VOCAB)
    answers(first, adds[:1])
    drain(first)

    second = ours.core(64)
    connect_folder(second, tmp_path, VOCAB)
    counts = Counter()
    got = answers(second, adds, counts)
    assert [each.output for each in got] == [each.output for each in want]
    assert counts["encoded_images"] == 1


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafts_change_no_token_after_an_image(models, tmp_path, method):
    """The weights are dummies, so the draft model is the target, but blind."""
    checkpoint = find(vision.save(tmp_path, "qwen3.5"), load_format="dummy")
    drafting = {"method": method, "adaptive": False}
    if method == "draft_model":
        drafting["model"] = str(tmp_path)
    add = models["qwen3.5"].add([user(picture(0), "What?")], max_tokens=30, temperature=1)
    outputs = []
    counts = Counter()
    threads = torch.get_num_threads()
    for config in None, json.dumps(drafting):
        settings = EngineSettings(speculative_config=config, kv_cache_memory_bytes=1 << 24)
        core, _ = build_core(checkpoint, settings)
        outputs.append(answers(core, [add], counts)[0].output)
    torch.set_num_threads(threads)
    assert outputs[0] == outputs[1]
    assert counts["accepted_tokens"]
