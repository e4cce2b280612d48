"""Each instruction set that this CPU runs, against the reference."""

import random
import sys

import _tailrace_cpu
import pytest
import torch

from tailrace_kernels.backends import load_ops
from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.ops import Attention, Batch, Norm, PagedCache, SamplingTable
from tailrace_kernels.quantize import quantize
from tailrace_kernels.reference import ReferenceOps

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
reference = ReferenceOps()


@pytest.fixture(params=_tailrace_cpu.instruction_sets())
def ops(request):
    torch.manual_seed(0)
    return CpuOps(2, request.param)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["none", "gelu", "swiglu"])
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_linear(ops, dtype, activation, bits):
    shapes = random.Random(0)
    for rows in [*range(1, 15), 301]:
        inputs, outputs = shapes.choice([1, 33, 700]), shapes.randint(1, 150)
        weight = torch.randn(outputs * (1 + (activation == "swiglu")), inputs) / inputs**0.5
        arguments = weight.to(dtype), torch.randn(len(weight)) if rows % 2 else None, activation
        x, packed = torch.randn(rows, inputs), ops.pack(*arguments, bits)
        got, want = ops.linear(x, packed), reference.linear(x, reference.pack(*arguments, bits))
        tolerance = 1e-3 if bits else 3e-5  # activations are rounded to 16 bits
        torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)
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
        got, want = ops.norm(ours := x.clone(), norm, add), reference.norm(x, norm, add)
        torch.testing.assert_close((got, ours), (want, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.007), (4, 0.09)])
def test_rounding_error_of_normal_weights(bits, most):
    weight = torch.randn(1100, 100, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    assert (quantize(weight, bits).restore(100) - weight).norm() / weight.norm() < most


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_ragged_attention(ops, dtype, seed):
    shapes = random.Random(seed)
    kv_heads, group = shapes.choice([1, 2]), shapes.choice([1, 3, 4, 7])
    dim, block_size = shapes.choice([12, 64, 80, 128]), shapes.choice([16, 32])
    layer = Attention(kv_heads * group, kv_heads, dim, dim**-0.5, shapes.choice([None, 1, 16, 37]))
    lengths = [1, 15, 16, 17, 64, 65, 150]
    tables = torch.randperm(len(lengths) * 10, dtype=torch.int32).view(len(lengths), 10)
    caches = [
        torch.full(
            (tables.numel(), *each.kv_block_shape(layer.kv_heads, layer.head_dim, block_size)),
            torch.nan,
            dtype=dtype,
        )
        for each in (ops, reference)
    ]
    cuts = [shapes.choice([n - 1, shapes.randrange(n)]) for n in lengths]
    for starts, ends in ([0] * len(cuts), cuts), (cuts, lengths):
        tokens = [(row, at) for row in range(len(cuts)) for at in range(starts[row], ends[row])]
        rows, positions = map(ints, zip(*tokens, strict=True))
        batch = Batch(rows, positions, rows)
        qkv = torch.randn(len(rows), (group + 2) * kv_heads * dim)
        want = reference.attention(qkv, layer, PagedCache(caches[1], tables), batch)
        got = ops.attention(qkv, layer, PagedCache(caches[0], tables), batch)
        torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("group", [1, 3, 8])
def test_attention_has_the_same_bits_in_any_batch(ops, group, window):
    """Scores are far apart, so that the running maximum moves and weights underflow."""
    layer, count = Attention(group, 1, 40, 1.0, window), 300
    qkv = torch.randn(count, (group + 2) * 40) * torch.linspace(0.1, 3, count)[:, None]
    table, zeros = torch.randperm(19, dtype=torch.int32)[None], ints([0] * count)

    def in_pieces(each, size):
        blocks = torch.full(
            (19, *each.kv_block_shape(layer.kv_heads, layer.head_dim, 16)), torch.nan
        )
        cache = PagedCache(blocks, table)
        batches = (Batch(zeros, at, zeros[: len(at)]) for at in ints(range(count)).split(size))
        return torch.cat([each.attention(qkv[b.positions], layer, cache, b) for b in batches])

    whole = in_pieces(ops, count)
    torch.testing.assert_close(whole, in_pieces(reference, count), atol=5e-4, rtol=1e-4)
    for size in 1, 7, 65:
        assert torch.equal(in_pieces(ops, size), whole)


@pytest.mark.parametrize("bits", [None, 8])
def test_only_wanted_rows_are_computed(ops, bits):
    packed, x = ops.pack(torch.randn(50, 30), bits=bits), torch.randn(60, 30)
    wanted = ints([index in (0, 29, 59) for index in range(60)])
    want = ops.linear(x, packed).clone()
    ops.linear(x, packed).fill_(torch.nan)  # the next result gets this buffer
    with ops.skip_unneeded(wanted):
        got = ops.linear(x, packed)
    assert torch.equal(got[wanted == 1], want[wanted == 1])
    assert got.isnan().all(1).sum() == 60 - 3 * 6
    assert torch.equal(ops.linear(x, packed), want)


def test_a_value_past_float16_saturates(ops):
    layer = Attention(1, 1, 16, 1.0)
    blocks = torch.zeros(
        1, *ops.kv_block_shape(layer.kv_heads, layer.head_dim, 16), dtype=torch.float16
    )
    cache = PagedCache(blocks, ints([[0]]))
    batch = Batch(ints([0]), ints([0]), ints([0]))
    assert ops.attention(torch.full((1, 48), 1e6), layer, cache, batch).tolist() == [[65504] * 16]


@pytest.mark.parametrize("vocab", [2, 301, 5000])
def test_sampling_draws_the_reference_tokens(ops, vocab):
    pick, count = random.Random(0), 200
    table = SamplingTable(
        temperature=torch.tensor(pick.choices([0, 0.01, 0.7, 1, 5], k=count)),
        top_p=torch.tensor(pick.choices([1, 1, 0.9, 0.3, 1e-9], k=count)),
        min_p=torch.tensor(pick.choices([0, 0, 0.05, 1.0], k=count)),
        top_k=ints(pick.choices([0, 0, 1, 40, 10**6], k=count)),
        seed=torch.randint(-(2**63), 2**63 - 1, (count,)),
    )
    logits = torch.randn(count, vocab) * 3
    logits[:, 1::3] = -torch.inf
    arguments = logits, table, torch.randperm(count).int(), torch.randint(9999, (count,)).int()
    assert ops.sample(*arguments).tolist() == reference.sample(*arguments).tolist()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_id(ops, value):
    floats = torch.tensor([0.0, 1.0]), torch.full((2,), 0.5), torch.zeros(2)
    table = SamplingTable(*floats, ints([3, 3]), torch.zeros(2, dtype=torch.int64))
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
