"""Each Triton kernel against the reference, on seeded random shapes."""

import random
from dataclasses import astuple, replace

import torch

from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.ops import Attention, Batch, Norm, PagedCache, SamplingTable
from tailrace_kernels.reference import ReferenceOps
from tests.kernels.cases import LoraCase

TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
reference = ReferenceOps()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def moved(parts, device):
    return type(parts)(*(x.to(device) if torch.is_tensor(x) else x for x in astuple(parts)))


def assert_close(got, want, dtype, scale=1):
    tolerance = TOLERANCES[dtype] * scale
    torch.testing.assert_close(got.float().cpu(), want, atol=tolerance, rtol=tolerance)


def check_norm(device, dtype, seed):
    width = random.Random(seed).choice([15, 64, 77, 1030])
    norm = Norm(torch.randn(width), 1e-5, torch.randn(width) if seed % 2 else None)
    x, add = (torch.randn(2, 3, width) + 1).to(dtype).float()
    for extra in None, add:
        ours, other = (
            x.to(device, dtype, copy=True),
            None if extra is None else add.to(device, dtype),
        )
        got = TritonOps(device).norm(ours, moved(norm, device), other)
        assert_close(got, reference.norm(x, norm, extra), dtype)
        assert_close(ours, x, dtype)


def check_linear(device, dtype, seed):
    pick = random.Random(seed)
    for bits, deterministic in (None, False), (None, True), (8, False), (4, False), (4, True):
        ops, activation = (
            TritonOps(device, deterministic=deterministic),
            ["none", "gelu", "swiglu"][seed % 3],
        )
        rows, inputs, outputs = (
            pick.choice([1, 7, 70]),
            pick.choice([33, 128, 200]),
            2 * pick.randint(1, 70),
        )
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(outputs).to(dtype).float() if pick.random() < 0.5 else None
        x, packed = (
            torch.randn(rows, inputs).to(device, dtype),
            ops.pack(weight, bias, activation, bits),
        )
        want = reference.linear(x.float().cpu(), reference.pack(weight, bias, activation, bits))
        assert_close(got := ops.linear(x, packed), want, dtype)
        if deterministic:
            # The interpreter's products are NumPy's, where a row's place in its tile matters.
            row = rows - 1 if device.type == "cuda" else (rows - 1) // 64 * 64
            assert torch.equal(ops.linear(x[row, None].clone(), packed)[0], got[row])


def check_lora(device, dtype, seed):
    ops = TritonOps(device, deterministic=True)
    case = LoraCase(dtype, ["none", "gelu", "swiglu"][seed % 3], bits=[None, 8, 4][seed // 2 % 3])
    x = case.x.to(device, dtype)
    base = case.pack_base(ops)
    adapted = ops.pack_lora(base, case.updates)
    got = ops.linear(x, adapted, moved(case.batch, device))
    assert_close(got, case.expected(), dtype, scale=2)
    assert torch.equal(got[case.unadapted], ops.linear(x, base)[case.unadapted])
    if device.type == "cuda":  # in the interpreter, a row's place in its tile matters
        alone = ops.linear(x[32:33].clone(), adapted, moved(case.batch_of([32]), device))
        assert torch.equal(alone[0], got[32])
    others_changed = replace(case.batch, adapters=ints([2, 1, 2, 2, 0, 0]))
    again = ops.linear(x, adapted, moved(others_changed, device))
    assert torch.equal(again[case.batch.rows == 1], got[case.batch.rows == 1])


class AttentionCase:
    """Shuffled blocks, NaN in every slot that is not written, and lengths around borders."""

    def __init__(self, device, dtype, seed, kv_dtype=None):
        self.pick = pick = random.Random(seed)
        kv_heads, group, dim = (
            pick.choice([1, 2]),
            pick.choice([1, 3, 4, 7]),
            [64, 12, 128, 80, 256][seed % 5],
        )
        angles = torch.rand(200, dim // 2) * 6
        rope = torch.cat([angles.cos(), angles.sin()], 1) if seed % 3 else None
        norms = [Norm(torch.rand(dim) + 0.5, 1e-6) if seed % 4 == 1 else None for _ in "qk"]
        window = pick.choice([None, None, 1, 16, 70])
        self.layer = Attention(kv_heads * group, kv_heads, dim, dim**-0.5, window, rope, *norms)
        self.device, self.dtype, self.kv_dtype = device, dtype, kv_dtype or dtype
        self.page, self.lengths = pick.choice([8, 16, 32]), [1, 16, 17, 63, 65, 140]
        self.tables = torch.randperm(6 * 18, dtype=torch.int32).view(6, 18)
        self.qkv = torch.randn(6, 140, (group + 2) * kv_heads * dim).to(dtype)

    def run(self, ops, cuts):
        """Every token's output, when each request is computed up to its cut and then to its end."""
        layer, device, is_ours = self.layer, ops.device, ops is not reference
        norms = {
            n: getattr(layer, n) and moved(getattr(layer, n), device) for n in ("q_norm", "k_norm")
        }
        layer = replace(layer, rope=None if layer.rope is None else layer.rope.to(device), **norms)
        shape = self.tables.numel(), *ops.kv_block_shape(layer.kv_heads, layer.head_dim, self.page)
        cache, out = torch.full(shape, torch.nan, device=device).to(self.kv_dtype), {}
        for starts, ends in ([0] * len(cuts), cuts), (cuts, self.lengths):
            tokens = [(row, at) for row in range(len(cuts)) for at in range(starts[row], ends[row])]
            rows, positions = map(ints, zip(*tokens, strict=True))
            qkv = self.qkv[rows, positions].to(device, self.dtype if is_ours else torch.float32)
            batch = moved(Batch(rows, positions, rows), device)
            paged = PagedCache(cache, self.tables.to(device))
            out.update(zip(tokens, ops.attention(qkv, layer, paged, batch), strict=True))
        return torch.stack([out[token] for token in sorted(out)])


def check_attention(device, dtype, seed, kv_dtype=None):
    case, ops = AttentionCase(device, dtype, seed, kv_dtype), TritonOps(device)
    if kv_dtype:  # the interpreter's rounding to fp8 is not the hardware's, so none is left to do
        case.qkv = case.qkv.to(kv_dtype).to(dtype)
        case.layer = replace(case.layer, rope=None, q_norm=None, k_norm=None)
    cuts = [case.pick.randrange(length) for length in case.lengths]
    ops.span, ops.few_programs = 64, 0
    assert_close(whole := case.run(ops, cuts), case.run(reference, cuts), dtype, scale=2)
    ops.few_programs = 12  # decodes, whose spans several programs share
    decoded = case.run(ops, [length - 1 for length in case.lengths])
    assert torch.equal(decoded, whole)


def check_fp8_attention(device, dtype, seed):
    check_attention(device, dtype, seed, torch.float8_e4m3fn)


def check_sampling(device, dtype, seed):
    pick, count, vocab = random.Random(seed), 8, [2, 301, 9000][seed % 3]
    table = SamplingTable(
        temperature=torch.tensor(pick.choices([0, 0.01, 0.7, 1.0, 5], k=count)).float(),
        top_p=torch.tensor(pick.choices([1, 1, 0.9, 0.3, 1e-9], k=count)).float(),
        min_p=torch.tensor(pick.choices([0, 0, 0.05, 1.0], k=count)).float(),
        top_k=ints(pick.choices([0, 0, 1, 40, 10**6], k=count)),
        seed=torch.randint(-(2**63), 2**63 - 1, (count,)),
    )
    logits = torch.randn(count, vocab) * 3
    logits[:, 1::3] = -torch.inf
    places = torch.randperm(count).int(), torch.randint(9999, (count,)).int()
    got = TritonOps(device).sample(
        logits.to(device), moved(table, device), *(x.to(device) for x in places)
    )
    assert got.tolist() == reference.sample(logits, table, *places).tolist()


CHECKS = check_norm, check_linear, check_lora, check_attention, check_fp8_attention, check_sampling
