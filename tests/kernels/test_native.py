"""The native kernels against the reference, for each instruction set that this CPU can run."""

import random
import sys

import pytest
import torch

from tailrace_kernels.backends import load_ops
from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.ops import Batch, SamplingTable
from tailrace_kernels.params import Attention, Norm, is_gated
from tailrace_kernels.reference import ReferenceOps
from tests.kernels.cases import (
    ints,
    random_sampling_inputs,
    rounded,
    split_qkv,
    two_steps,
    unwritten_cache,
)
from tests.kernels.layer_cases import ACTIVATIONS

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
reference = ReferenceOps()


@pytest.fixture
def ops(instruction_set):
    return CpuOps(2, instruction_set)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_linear(ops, dtype, activation):
    pick = random.Random(0)
    for rows in [*range(1, 15), 301]:
        inputs = pick.choice([1, 33, 700])
        outputs = pick.randint(1, 150)
        weight_rows = 2 * outputs if is_gated(activation) else outputs
        weight = (torch.randn(weight_rows, inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(weight_rows) if rows % 2 else None
        x = torch.randn(rows, inputs)
        packed = ops.pack(weight, bias, activation)
        got = ops.linear(x, packed)
        want = reference.linear(x, reference.pack(weight, bias, activation))
        torch.testing.assert_close(got, want, atol=3e-5, rtol=3e-5)
        alone = ops.linear(x[-1:], packed)
        assert torch.equal(alone, got[-1:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_is_exact(ops, dtype):
    table = (torch.randn(77, 19) * torch.logspace(-7, 3, 19)).to(dtype)
    assert torch.equal(ops.embed(ints(list(range(77))), ops.pack(table)), table.float())


@pytest.mark.parametrize("width", [1, 15, 16, 77])
@pytest.mark.parametrize("biased", [False, True])
def test_norm(ops, width, biased):
    norm = Norm(torch.randn(width), 1e-5, torch.randn(width) if biased else None)
    x = torch.randn(19, width) * 30 + 5
    for add in None, torch.randn_like(x):
        native_x = x.clone()
        got = ops.norm(native_x, norm, add)
        want = reference.norm(x, norm, add)
        torch.testing.assert_close((got, native_x), (want, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_ragged_attention(ops, dtype, seed):
    pick = random.Random(seed)
    num_kv_heads = pick.choice([1, 2])
    group = pick.choice([1, 3, 4, 7])
    head_dim = pick.choice([12, 64, 80, 128])
    block_size = pick.choice([16, 32])
    layer = Attention(
        num_heads=num_kv_heads * group,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        sliding_window=pick.choice([None, 1, 16, 37]),
    )
    lengths = [1, 15, 16, 17, 64, 65, 150]
    block_tables = torch.randperm(len(lengths) * 10, dtype=torch.int32).view(len(lengths), 10)
    native_cache = unwritten_cache(ops, layer, block_tables, block_size, dtype)
    reference_cache = unwritten_cache(reference, layer, block_tables, block_size, dtype)
    cuts = [pick.choice([length - 1, pick.randrange(length)]) for length in lengths]
    for batch in two_steps(cuts, lengths):
        qkv = torch.randn(len(batch.rows), (group + 2) * num_kv_heads * head_dim)
        want = reference.attention(*split_qkv(qkv, layer), layer, reference_cache, batch)
        got = ops.attention(*split_qkv(qkv, layer), layer, native_cache, batch)
        torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("group", [1, 3, 8])
def test_attention_has_the_same_bits_in_any_batch(ops, group, window):
    """Scores are far apart, so that the running maximum moves and weights underflow."""
    count = 300
    layer = Attention(group, num_kv_heads=1, head_dim=40, scale=1.0, sliding_window=window)
    qkv = torch.randn(count, (group + 2) * 40) * torch.linspace(0.1, 3, count)[:, None]
    block_tables = torch.randperm(19, dtype=torch.int32)[None]

    def in_pieces(backend, size):
        cache = unwritten_cache(backend, layer, block_tables, block_size=16)
        outputs = []
        for positions in ints(range(count)).split(size):
            zeros = torch.zeros_like(positions)
            batch = Batch(token_ids=zeros, positions=positions, rows=zeros)
            outputs.append(
                backend.attention(*split_qkv(qkv[positions], layer), layer, cache, batch)
            )
        return torch.cat(outputs)

    whole = in_pieces(ops, count)
    torch.testing.assert_close(whole, in_pieces(reference, count), atol=5e-4, rtol=1e-4)
    for size in 1, 7, 65:
        assert torch.equal(in_pieces(ops, size), whole)


@pytest.mark.parametrize("bits", [None, 8])
def test_only_wanted_rows_are_computed(ops, bits):
    packed = ops.pack(rounded(torch.randn(50, 30), bits))
    x = torch.randn(60, 30)
    wanted = ints([index in (0, 29, 59) for index in range(60)])
    want = ops.linear(x, packed).clone()
    ops.linear(x, packed).fill_(torch.nan)  # the next result gets this buffer
    with ops.skip_unneeded(wanted):
        got = ops.linear(x, packed)
    assert torch.equal(got[wanted == 1], want[wanted == 1])
    assert got.isnan().all(1).sum() == 60 - 3 * 6  # each wanted row is in a tile of six
    assert torch.equal(ops.linear(x, packed), want)


def test_leaving_a_nested_skip_restores_the_outer_one(ops):
    packed = ops.pack(torch.randn(50, 30))
    x = torch.randn(6, 30)
    with ops.skip_unneeded(ints([0] * 6)):
        with ops.skip_unneeded(None):
            ops.linear(x, packed).fill_(torch.nan)  # the next result gets this buffer
        assert ops.linear(x, packed).isnan().all()


def test_a_value_past_float16_saturates(ops):
    layer = Attention(num_heads=1, num_kv_heads=1, head_dim=16, scale=1.0)
    cache = unwritten_cache(ops, layer, ints([[0]]), block_size=16, dtype=torch.float16)
    batch = Batch(ints([0]), ints([0]), ints([0]))
    qkv = split_qkv(torch.full((1, 48), 1e6), layer)
    assert ops.attention(*qkv, layer, cache, batch).tolist() == [[65504] * 16]


@pytest.mark.parametrize("vocab_size", [2, 301, 5000])
def test_sampling_draws_the_reference_tokens(ops, vocab_size):
    arguments = random_sampling_inputs(random.Random(0), count=200, vocab_size=vocab_size)
    assert ops.sample(*arguments).tolist() == reference.sample(*arguments).tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_id(ops, value):
    table = SamplingTable(
        temperature=torch.tensor([0.0, 1.0]),
        top_p=torch.full((2,), 0.5),
        min_p=torch.zeros(2),
        top_k=ints([3, 3]),
        seed=torch.zeros(2, dtype=torch.int64),
    )
    tokens = ops.sample(torch.full((2, 50), value), table, ints([0, 1]), ints([0, 0]))
    assert all(0 <= token < 50 for token in tokens.tolist())


def test_the_native_kernels_are_the_default():
    assert isinstance(load_ops("auto", 1), CpuOps)


@pytest.mark.parametrize(
    ("module", "cause"), [("_tailrace_cpu", "not built"), ("tailrace_kernels.cpu", "did not load")]
)
def test_without_the_extension_the_reference_runs_and_says_why(monkeypatch, module, cause):
    monkeypatch.setitem(sys.modules, module, None)
    fallback = load_ops("auto", 1)
    assert isinstance(fallback, ReferenceOps)
    assert cause in fallback.description
    with pytest.raises(ImportError, match=cause):
        load_ops("cpu", 1)
