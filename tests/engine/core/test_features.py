"""Speculation, quantization and constraints, on a real core."""

import itertools
from dataclasses import replace

import pytest
import torch
from llguidance import grammar_from

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models.loader import load_model
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import EOS, find, oracle_logits
from tests.support.engines import all_logits, generate, random_tokens
from tests.support.families import VOCAB

STOPS = frozenset([EOS])


def core_of(model, overlap=0, **settings):
    core = build_core(find(model), EngineSettings(**settings))[0]
    core._overlap = overlap
    return core


def outputs(core, adds):
    made = []
    while adds or core.busy:
        made += core.step(adds).outputs
        adds = []
    return made


def test_speculation_changes_no_token_and_no_score(tiny):
    few = Sampling(150, allowed_token_ids=(5, 6, 7), logprobs=1)
    kinds = (
        few,
        replace(few, temperature=1, seed=1),
        replace(few, temperature=2, frequency_penalty=0.1),
    )
    adds = [AddRequest(i, [5, 6, 7] * 5, sampling) for i, sampling in enumerate(kinds)]
    plain = outputs(core_of(tiny), adds)
    guessed = outputs(core_of(tiny, speculative_config='{"method": "ngram"}'), adds)
    for add in adds:
        want, got = (
            [
                pair
                for o in made
                if o.id == add.id
                for pair in zip(o.tokens, o.logprobs, strict=True)
            ]
            for made in (plain, guessed)
        )
        assert got == want
        assert any(len(o.tokens) > 1 for o in guessed if o.id == add.id)


@pytest.mark.parametrize(
    ("method", "most", "from_activations"),
    [("int8", 0.06, 0.001), ("fp8", 0.3, 0.02), ("int4", 0.7, 0.05)],
)
def test_quantized_logits_are_near_transformers_and_free_of_the_batch(
    tiny, method, most, from_activations
):
    tokens = random_tokens(60, VOCAB)
    native, reference = (
        load_model(find(tiny), load_ops(b, 2), quantization=method) for b in ("cpu", "reference")
    )
    got, want = all_logits(native, tokens), oracle_logits(tiny, tokens)
    assert 1e-3 < (got - want).norm() / want.norm() < most
    assert (got - all_logits(reference, tokens)).norm() / want.norm() < from_activations
    assert torch.equal(got, all_logits(native, tokens, chunk=1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quantization": "bitsandbytes"}, "bitsandbytes is not supported"),
        ({"quantization": "awq"}, "this one is not quantized"),
        ({"speculative_config": '{"method": "eagle"}'}, "eagle"),
        ({"speculative_config": "ngram"}, "takes JSON"),
        ({"kv_cache_dtype": "fp8"}, "fp8 needs a GPU"),
        ({"lora_modules": ("nameless",)}, "NAME=PATH"),
    ],
)
def test_refusals(tiny, settings, cause):
    with pytest.raises(StartupError, match=cause):
        core_of(tiny, **settings)


def test_a_grammar_survives_preemption_overlap_and_a_new_core(tiny):
    grammar = grammar_from("regex", "([a-c]{3}-){20}")
    sampling = Sampling(99, temperature=1, stop_token_ids=STOPS, grammar=grammar)
    adds = [AddRequest(i, [i] * 20, replace(sampling, seed=i)) for i in range(4)]
    want = generate(core_of(tiny), adds)
    assert {len(find(tiny).load_tokenizer().decode(t[:-1]).split("-")) for t in want.values()} == {
        21
    }
    tight = core_of(tiny, overlap=1, kv_cache_memory_bytes=256 * 160)
    assert generate(tight, adds) == want
    assert tight.scheduler.num_preemptions
    rest = generate(core_of(tiny), [replace(add, generated=want[add.id][:9]) for add in adds])
    assert rest == {i: tokens[9:] for i, tokens in want.items()}


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_draw_made_again_for_a_late_mask_has_the_same_token_and_score(tiny, overlap):
    grammar = grammar_from("regex", "([a-c]{3}-){20}")
    sampling = Sampling(40, temperature=1, frequency_penalty=0.5, logprobs=1, grammar=grammar)
    adds = [AddRequest(i, [i] * 15, replace(sampling, seed=i)) for i in range(3)]
    late = core_of(tiny, overlap)
    constraints = late._constraints
    unwanted = itertools.cycle([True, False])
    real_mask = constraints.masks

    def mask(request_id):
        made = real_mask(request_id)
        if made and next(unwanted):
            constraints._finish(constraints._requests[request_id], made[0])
            return []
        return made

    constraints.masks = mask
    want, got = (
        sorted(outputs(core, adds), key=lambda output: output.id) for core in (core_of(tiny), late)
    )
    assert got == want


def test_a_grammar_waits_for_a_thought_to_close(tiny):
    opens, closes, [x] = 299, 300, find(tiny).load_tokenizer().encode("x")
    sampling = Sampling(
        9, stop_token_ids=STOPS, grammar=grammar_from("regex", "x"), thinking=(opens, closes)
    )
    adds = [
        AddRequest(0, [5], replace(sampling, logit_bias={opens: 50, closes: 100})),
        AddRequest(1, [5, opens], replace(sampling, logit_bias={closes: 100}), generated=[7, 8]),
        AddRequest(2, [opens, closes], replace(sampling, logit_bias={opens: 100})),
    ]
    assert generate(core_of(tiny), adds) == {
        0: [opens, closes, x, EOS],
        1: [closes, x, EOS],
        2: [x, EOS],
    }


def test_a_bad_grammar_fails_alone(tiny):
    made = outputs(
        core_of(tiny),
        [AddRequest(0, [5], Sampling(3, grammar="start: (")), AddRequest(1, [5], Sampling(3))],
    )
    assert [(o.id, bool(o.error)) for o in made if o.error or o.finish_reason] in (
        [(0, True), (1, False)],
        [(1, False), (0, True)],
    )
