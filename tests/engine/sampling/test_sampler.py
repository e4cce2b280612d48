import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tailrace_engine.messages import Sampling
from tailrace_engine.sampling.processors import Draws
from tailrace_engine.sampling.sampler import Sampler
from tailrace_engine.scheduler.plan import NewRequest
from tailrace_kernels.backends import load_ops

LOGITS = torch.tensor([2.0, 1.5, 1.0, 0.5, 0.0, -0.5, -1.0, -4.0])


def run(history=(0,), num_prompt=1, count=1, backend="cpu", mask=None, **options):
    """Draw after `history` at `count` positions. Returns the tokens and the adjusted logits."""
    sampler = Sampler(load_ops(backend, 1), torch.tensor([history], dtype=torch.int32), len(LOGITS))
    sampler.add_request(NewRequest(0, list(history), num_prompt, Sampling(9, **options)))
    logits = LOGITS.repeat(count, 1)
    draws = Draws([0], [len(history) - 1])
    rows = torch.zeros(count, dtype=torch.int32)
    positions = torch.arange(count, dtype=torch.int32)
    return sampler.sample(logits, draws, rows, positions, {0: [mask]} if mask else {}), logits[0]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        ({"top_k": 4, "top_p": 0.75}, [TopKLogitsWarper(4), TopPLogitsWarper(0.75)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(backend, options, warpers):
    scores = LOGITS[None] / 0.8
    for warper in warpers:
        scores = warper(None, scores)
    want, count = scores.softmax(-1)[0], 4000
    tokens, _ = run(count=count, backend=backend, temperature=0.8, seed=2**64 - 1, **options)
    got = tokens.bincount(minlength=8) / count
    assert ((got - want).abs() <= 4 * (want * (1 - want) / count).sqrt()).all()


def test_a_seed_fixes_the_draws_and_another_changes_them():
    first, again, other = (run(count=50, temperature=1, seed=s)[0].tolist() for s in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    "sharp", [{"temperature": 1e-38}, {"top_p": 1e-60}, {"top_k": 1}, {"min_p": 1.0}]
)
def test_very_sharp_sampling_is_greedy(sharp):
    assert run(count=50, **{"temperature": 1} | sharp)[0].tolist() == [0] * 50


def test_repetition_penalty_covers_the_prompt_and_counts_once():
    history = [0, 6, 1, 1]
    want = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([history]), LOGITS[None].clone())
    torch.testing.assert_close(run(history, 2, repetition_penalty=1.7)[1], want[0])


def test_presence_and_frequency_cover_only_the_output():
    _, logits = run([0, 1, 2, 1, 1], 1, presence_penalty=0.5, frequency_penalty=0.25)
    assert (LOGITS - logits).tolist() == [0, 1.25, 0.75, 0, 0, 0, 0, 0]


def test_logit_bias():
    tokens, logits = run(logit_bias={7: 100.0, 0: -1.0})
    assert (tokens.item(), (logits - LOGITS).tolist()) == (7, [-1, 0, 0, 0, 0, 0, 0, 100])


@pytest.mark.parametrize(("history", "token"), [([5], 2), ([5, 5], 2), ([5, 5, 5], 0)])
def test_min_tokens_bans_stop_tokens_until_it_is_reached(history, token):
    assert run(history, min_tokens=2, stop_token_ids=frozenset([0, 1]))[0].item() == token


def test_each_row_of_a_batch_has_its_own_lists_and_mask():
    kinds = [{}, {"allowed_token_ids": (4, 6)}, {"logit_bias": {7: 100.0}}, {}]
    sampler = Sampler(load_ops("cpu", 1), torch.zeros((4, 1), dtype=torch.int32), len(LOGITS))
    for row, options in enumerate(kinds):
        sampler.add_request(NewRequest(row, [0], 1, Sampling(9, **options)))
    rows = torch.tensor([3, 2, 1, 0], dtype=torch.int32)
    draws = Draws(rows.tolist(), [0] * len(rows))
    masks = {1: [bytes([0b11100000])], 3: [bytes([0b1100])]}
    tokens = sampler.sample(LOGITS.repeat(4, 1), draws, rows, torch.zeros_like(rows), masks)
    assert tokens.tolist() == [2, 7, 6, 0]


def test_allowed_tokens_and_masks():
    assert run(allowed_token_ids=(4, 6))[0].item() == 4
    assert run(allowed_token_ids=(4, 6), mask=bytes([0b11100000]))[0].item() == 6


def test_a_request_inherits_no_option_from_the_one_that_had_its_row():
    sampler = Sampler(load_ops("cpu", 1), torch.zeros((1, 2), dtype=torch.int32), len(LOGITS))
    earlier = Sampling(
        9,
        min_tokens=5,
        stop_token_ids=frozenset([0]),
        presence_penalty=1,
        repetition_penalty=2,
        logit_bias={3: 9.0},
        allowed_token_ids=(3,),
    )
    for sampling in earlier, Sampling(9):
        sampler.add_request(NewRequest(0, [0], 1, sampling))
    logits = LOGITS[None].clone()
    zero = torch.zeros(1, dtype=torch.int32)
    sampler.sample(logits, Draws([0], [1]), zero, zero, {})
    assert torch.equal(logits[0], LOGITS)
