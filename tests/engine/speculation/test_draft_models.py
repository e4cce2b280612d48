"""A draft model or a multi-token head changes how many tokens a step gives, and nothing else."""

import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import grammar_from

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_engine.structured import constraints
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import EOS, edit_json, find, save, save_model
from tests.support.drafts import add_mtp_head, save_noisy_copy
from tests.support.engines import answers, audit_blocks, random_tokens
from tests.support.families import SHAPE, VOCAB

SMALL = {"max_num_batched_tokens": 40, "max_num_seqs": 4, "threads": 1, "max_model_len": 200}
# The target's family, and the draft's. "noisy" is a noisy copy of the target.
PAIRS = [
    ("qwen3", "noisy"),
    ("qwen3.5", "noisy"),
    ("qwen3.5", "mtp"),
    ("gemma3", "noisy"),
    ("nemotron-h", "mistral"),
    ("llama3", "lfm2"),
]
GRAMMAR = grammar_from("regex", "([a-c]{3}-){40}")


def core_of(model, speculation=None, **options):
    config = speculation and json.dumps({"adaptive": False, **speculation}, default=str)
    return build_core(find(model), EngineSettings(**SMALL | options, speculative_config=config))[0]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: save(tmp_path_factory.mktemp("model"), family))


@pytest.fixture(scope="module")
def cores_of(folder_of, tmp_path_factory):
    @cache
    def cores(family, draft):
        """The pools are so small that requests are preempted, and some go without drafts."""
        model = folder_of(family)
        scratch = tmp_path_factory.mktemp("draft") / "model"
        if draft == "mtp":
            model = shutil.copytree(model, scratch)
            add_mtp_head(model)
            speculation = {"method": "mtp"}
        else:
            folder = save_noisy_copy(model, scratch) if draft == "noisy" else folder_of(draft)
            speculation = {"model": folder, "kv_cache_memory_bytes": 300_000}
        speculation["disable_by_batch_size"] = 4
        roomy = core_of(model)
        config = roomy.scheduler.config
        num_blocks = 14 * len(config.windows) + 8 * config.blocks_per_state
        return roomy, core_of(model, speculation, num_gpu_blocks_override=num_blocks)

    return cores


def random_request(rng, request_id):
    # With few tokens to choose from, even an unrelated model is often right.
    kind = rng.choice(
        [
            {},
            {"allowed_token_ids": (5, 6), "logit_bias": {5: 1.0}},
            {"allowed_token_ids": (EOS, 5, 6, 7), "min_tokens": 9, "frequency_penalty": 0.2},
            {"grammar": GRAMMAR},
            {"allowed_token_ids": (5, 6, 7), "bad_words": ((5, 6),), "repetition_penalty": 1.2},
        ]
    )
    sampling = Sampling(
        rng.randint(1, 60),
        temperature=rng.choice([0, 0.7, 5]),
        top_p=rng.choice([1, 0.9]),
        seed=rng.getrandbits(30),
        stop_token_ids=frozenset([EOS]),
        logprobs=rng.choice([None, 2]),
        **kind,
    )
    prompt = random_tokens(40, VOCAB) + random_tokens(90, VOCAB, rng.random())
    return AddRequest(request_id, prompt[: rng.randint(1, 130)], sampling)


@pytest.mark.parametrize(("family", "draft"), PAIRS)
@settings(max_examples=8)
@given(seed=st.integers(), overlap=st.integers(0, 1))
def test_drafts_change_no_token_and_no_logprob(cores_of, family, draft, seed, overlap):
    rng = random.Random(seed)
    plain, drafting = cores_of(family, draft)
    drafting._overlap = overlap
    adds = [random_request(rng, index) for index in range(6)]
    counts = Counter()
    want = answers(plain, adds)
    got = answers(drafting, adds, counts)
    assert [each.output for each in got] == [each.output for each in want]
    assert counts["draft_tokens"]
    audit_blocks(drafting.scheduler)

    # After a failover, a request arrives with some of its output.
    add, answer = max(zip(adds, want, strict=True), key=lambda pair: len(pair[1].tokens))
    half = len(answer.tokens) // 2
    [rest] = answers(drafting, [replace(add, generated=answer.tokens[:half])])
    assert rest.tokens == answer.tokens[half:]


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma3", "granite4"])
def test_a_model_that_drafts_for_itself_is_always_right(folder_of, family):
    """So the draft model's cache, state, penalties and noise all keep in step with the target's."""
    core = core_of(folder_of(family), {"model": folder_of(family)})
    samplings = Sampling(70), Sampling(70, temperature=1, top_p=0.9, seed=3, frequency_penalty=0.5)
    for length in 5, 100, 100:  # the last hits the draft model's prefix cache
        counts = Counter()
        prompt = random_tokens(length, VOCAB)
        answers(core, [AddRequest(i, prompt, each) for i, each in enumerate(samplings)], counts)
        assert counts["accepted_tokens"] == counts["draft_tokens"] > 80


def test_drafts_are_accepted_under_a_grammar(tiny, monkeypatch):
    monkeypatch.setattr(constraints, "WAIT_SECONDS", 60)  # however busy this machine is
    monkeypatch.setattr(constraints, "SLOW_SECONDS", 60)
    counts = Counter()
    add = AddRequest(0, [5, 6], Sampling(60, grammar=grammar_from("regex", "[^a-m]{900}")))
    [got] = answers(core_of(tiny, {"model": tiny}), [add], counts)
    assert [got] == answers(core_of(tiny), [add])
    assert counts["accepted_tokens"] > 10


def test_a_quantized_draft_with_a_shorter_context_and_less_padding(tiny, tmp_path):
    draft = save_model(tmp_path, "llama", {**SHAPE, "vocab_size": VOCAB - 8})
    core = core_of(tiny, {"model": draft, "quantization": "int8", "max_model_len": 30})
    beyond = VOCAB - 1
    adds = [
        AddRequest(0, [5, 6], Sampling(60, allowed_token_ids=(5, 6))),
        AddRequest(1, [beyond], Sampling(20)),
        AddRequest(2, [5], Sampling(20, temperature=9, allowed_token_ids=(5, 6, beyond))),
        AddRequest(3, [5], Sampling(20, logit_bias={beyond: 100})),
    ]
    counts = Counter()
    assert answers(core, adds, counts) == answers(core_of(tiny), adds)
    assert counts["accepted_tokens"]


def test_an_aborted_request_frees_its_place_in_the_draft_model(tiny):
    core = core_of(tiny, {"model": tiny, "disable_by_batch_size": 1})
    for request_id in range(3):
        core.step([AddRequest(request_id, [5, request_id], Sampling(100))])
        assert core.step().counts["accepted_tokens"] == 5
        core.step([AbortRequest(request_id)])
    assert not core._proposer._drafter._kv_cache.pool.num_used


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_the_head_guesses_what_transformers_layers_do(tmp_path, family):
    logits_after = add_mtp_head(save(tmp_path, family))
    for _ in "packed", "mapped":
        core = core_of(tmp_path, {"method": "qwen3_next_mtp"}, kv_cache_dtype="float32")
        drafter = core._proposer._drafter
        lengths = []

        def guess(drafts, real=drafter.guess, lengths=lengths):
            guesses = real(drafts)
            for request, got in guesses.items():
                want = logits_after(request.token_ids, drafts[request]).softmax(-1)
                assert got.token == want.argmax()
                assert got.probability == pytest.approx(want.max().item(), rel=2e-3)
                lengths.append(len(drafts[request]))
            return guesses

        drafter.guess = guess
        prompts = random_tokens(50, VOCAB), random_tokens(3, VOCAB, seed=1)
        answers(core, [AddRequest(i, each, Sampling(8)) for i, each in enumerate(prompts)])
        assert set(lengths) == set(range(5))


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    swapped = shutil.copytree(tiny, tmp_path / "swapped")
    model = json.loads((swapped / "tokenizer.json").read_text())["model"]
    vocab = model["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    edit_json(swapped / "tokenizer.json", model=model)
    with pytest.raises(StartupError, match=f"another vocabulary .* from token {vocab['b']} on"):
        core_of(tiny, {"model": swapped})
    short = save_model(tmp_path / "short", "llama", {**SHAPE, "vocab_size": 200})
    with pytest.raises(StartupError, match=r"another vocabulary .* of only 200 tokens"):
        core_of(tiny, {"model": short})


@pytest.mark.parametrize(
    ("family", "speculation", "cause"),
    [
        ("qwen3", {"model": "/nowhere"}, "the draft model: /nowhere is not a folder"),
        ("qwen3", {"method": "draft_model"}, "needs a model"),
        ("qwen3", {"model": "a", "prompt_lookup_max": 2}, "prompt_lookup_max is not supported"),
        ("qwen3", {"model": "a", "draft_tensor_parallel_size": 2}, "never split"),
        ("qwen3", {"model": "a", "adaptive": "no"}, "adaptive must be true or false"),
        ("qwen3", {"method": "mtp"}, "for Qwen3.5 and Qwen3-Next, not qwen3"),
        ("qwen3.5", {"method": "mtp"}, "has no mtp.fc.weight"),
        ("qwen3.5", {"method": "mtp", "model": "a"}, "model is not supported with the method mtp"),
    ],
)
def test_refusals(folder_of, family, speculation, cause):
    with pytest.raises(StartupError, match=cause):
        core_of(folder_of(family), speculation)
