"""The native ops of whole layers match the reference, and have the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.params import Routing
from tailrace_kernels.reference import ReferenceOps
from tailrace_kernels.reference.routing import route
from tests.kernels.layer_cases import (
    AttentionCase,
    ExpertCase,
    ImageAttentionCase,
    RecurrentCase,
    SmallOpsCase,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
reference = ReferenceOps()


@pytest.fixture
def ops(instruction_set):
    return CpuOps(2, instruction_set)


@pytest.mark.parametrize("seed", range(3 * len(AttentionCase.KINDS)))
def test_every_kind_of_attention(ops, seed):
    dtype = DTYPES[seed % 3]
    case = AttentionCase(dtype, seed)
    case.block_size = max(16, case.block_size)
    got = case.run(ops, case.random_cuts)
    want = case.run(reference, case.random_cuts)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    # An entry that is normed or rotated with other bits may round the other way in a 16-bit cache.
    # One step of rounding is `eps` for an entry below 2, and grows with a larger one.
    eps = torch.finfo(dtype).eps
    allowed = (eps * want.abs()).clamp(min=max(5e-5, eps))
    assert ((got - want).abs() <= allowed).all()
    assert torch.equal(case.run(ops, case.decode_cuts), got)


@pytest.mark.parametrize("seed", range(6))
def test_attention_with_images(ops, seed):
    case = ImageAttentionCase(torch.float32, seed)
    case.block_size = max(16, case.block_size)
    got = case.run(ops, case.random_cuts)
    torch.testing.assert_close(got, case.run(reference, case.random_cuts), atol=5e-5, rtol=0)
    assert torch.equal(case.run(ops, case.decode_cuts), got)


@pytest.mark.parametrize("seed", range(12))
def test_a_recurrent_state_goes_on_across_chunks_and_ignores_drafts(ops, seed):
    case = RecurrentCase(torch.float32, seed)
    whole = case.run(ops, chunk=30)
    torch.testing.assert_close(whole, case.run(reference, chunk=30), atol=5e-5, rtol=5e-5)
    torch.testing.assert_close(whole, case.run(reference, 4, num_drafts=2), atol=5e-5, rtol=5e-5)
    for chunk, num_drafts in (1, 0), (1, 3), (2, 1), (7, 5):
        assert torch.equal(case.run(ops, chunk, num_drafts), whole)


@pytest.mark.parametrize("seed", range(12))
def test_experts(ops, instruction_set, seed):
    case = ExpertCase(DTYPES[seed % 3], seed)
    got = case.run(ops)
    tolerance = {None: 5e-5, 8: 2e-3, 4: 5e-2}[case.bits]  # activations have 32, 16 and 8 bits
    torch.testing.assert_close(got, case.run(reference), atol=tolerance, rtol=tolerance)
    assert torch.equal(case.run(CpuOps(1, instruction_set), slice(17, 18)), got[17:18])
    assert torch.equal(case.run(ops, slice(30, 33)), got[30:33])


def test_a_tie_goes_to_the_lower_expert():
    ids, weights = route(torch.tensor([[0.0, 1.0, 0.0, 1.0, 0.0]]), Routing(3))
    assert ids.tolist() == [[1, 3, 0]]
    assert weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("seed", [0, 3])
def test_a_token_with_broken_router_logits_disturbs_no_other(ops, seed, value):
    case = ExpertCase(torch.float32, seed)
    want = case.run(ops)
    case.logits[0] = value
    assert torch.equal(case.run(ops)[1:], want[1:])


def test_a_routing_that_cannot_be_met_is_refused(ops):
    case = ExpertCase(torch.float32, 3)
    case.routing = replace(case.routing, top_k=7)
    with pytest.raises(ValueError, match="cannot choose 7 of 6 experts"):
        case.run(ops)


@pytest.mark.parametrize("seed", range(6))
def test_small_ops(ops, seed):
    case = SmallOpsCase(DTYPES[seed % 3], seed)
    torch.testing.assert_close(case.run(ops), case.run(reference), atol=2e-5, rtol=2e-5)
