"""Each Triton kernel against the reference, on seeded random shapes.

`make gpu-check` runs these checks on a GPU, and test_without_a_gpu.py in Triton's interpreter.
"""

import random
from dataclasses import replace

import torch

from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.gpu.mixers import SplitKV
from tailrace_kernels.params import Norm
from tailrace_kernels.reference import ReferenceOps
from tests.kernels.cases import LoraCase, ints, random_sampling_inputs
from tests.kernels.layer_cases import (
    ACTIVATIONS,
    AttentionCase,
    ExpertCase,
    RecurrentCase,
    SmallOpsCase,
    moved,
)

TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
reference = ReferenceOps()


def assert_close(got, want, dtype, scale=1):
    tolerance = TOLERANCES[dtype] * scale
    torch.testing.assert_close(got.float().cpu(), want, atol=tolerance, rtol=tolerance)


def check_norm(device, dtype, seed):
    width = random.Random(seed).choice([15, 64, 77, 1030])
    norm = Norm(torch.randn(width), 1e-5, bias=torch.randn(width) if seed % 2 else None)
    x, residual = (torch.randn(2, 3, width) + 1).to(dtype).float()
    for add in None, residual:
        device_x = x.to(device, dtype, copy=True)
        device_add = None if add is None else add.to(device, dtype)
        got = TritonOps(device).norm(device_x, moved(norm, device), device_add)
        assert_close(got, reference.norm(x, norm, add), dtype)
        assert_close(device_x, x, dtype)


def check_linear(device, dtype, seed):
    pick = random.Random(seed)
    activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
    for bits, deterministic in (None, False), (None, True), (8, False), (4, False), (4, True):
        ops = TritonOps(device, deterministic=deterministic)
        rows = pick.choice([1, 7, 70])
        inputs = pick.choice([33, 128, 200])
        outputs = 2 * pick.randint(1, 70)
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(outputs).to(dtype).float() if pick.random() < 0.5 else None
        x = torch.randn(rows, inputs).to(device, dtype)
        packed = ops.pack(weight, bias, activation, bits)
        got = ops.linear(x, packed)
        want = reference.linear(x.float().cpu(), reference.pack(weight, bias, activation, bits))
        assert_close(got, want, dtype)
        if deterministic:
            # The interpreter multiplies with NumPy, where a row's bits depend on its place in the
            # tile. So there the row that is run alone must be the first of its tile.
            row = rows - 1 if device.type == "cuda" else (rows - 1) // 64 * 64
            assert torch.equal(ops.linear(x[row, None].clone(), packed)[0], got[row])


def check_lora(device, dtype, seed):
    ops = TritonOps(device, deterministic=True)
    case = LoraCase(dtype, ACTIVATIONS[seed % 3], bits=[None, 8, 4][seed // 2 % 3])
    x = case.x.to(device, dtype)
    base = case.pack_base(ops)
    adapted = ops.pack_lora(base, case.updates)
    got = ops.linear(x, adapted, moved(case.batch, device))
    assert_close(got, case.expected(), dtype, scale=2)
    assert torch.equal(got[case.unadapted], ops.linear(x, base)[case.unadapted])

    others_changed = replace(case.batch, adapters=ints([2, 1, 2, 2, 0, 0]))
    again = ops.linear(x, adapted, moved(others_changed, device))
    assert torch.equal(again[case.batch.rows == 1], got[case.batch.rows == 1])
    if device.type == "cuda":  # see check_linear
        alone = ops.linear(x[30:31].clone(), adapted, moved(case.batch_of([30]), device))
        assert torch.equal(alone[0], got[30])


def check_attention(device, dtype, seed, kv_dtype=None):
    is_thorough = device.type == "cuda" or (seed == 0 and not kv_dtype)  # the interpreter is slow
    case = AttentionCase(
        dtype, seed, kv_dtype, AttentionCase.LENGTHS if is_thorough else (1, 17, 67)
    )
    if kv_dtype:
        # The interpreter rounds to fp8 differently from a GPU, so K and V must need no rounding.
        case.qkv = case.qkv.to(kv_dtype).to(dtype)
        case.layer = replace(case.layer, rope=None, q_norm=None, k_norm=None, v_norm=None)
    ops = TritonOps(device)
    ops.split_kv = SplitKV(span=64, threshold=0)
    unsplit = case.run(ops, case.random_cuts)
    assert_close(unsplit, case.run(reference, case.random_cuts), dtype, scale=2)

    # The second step is now six decodes, which are few enough for split-KV.
    ops.split_kv = SplitKV(span=64, threshold=12)
    split = case.run(ops, case.decode_cuts)
    assert torch.equal(split, unsplit)


def check_fp8_attention(device, dtype, seed):
    check_attention(device, dtype, seed, torch.float8_e4m3fn)


def check_recurrent(device, dtype, seed):
    case = RecurrentCase(dtype, seed)
    whole = case.run(TritonOps(device), chunk=30)
    assert_close(whole, case.run(reference, chunk=30), dtype, scale=4)
    assert torch.equal(case.run(TritonOps(device), chunk=[1, 3, 8][seed % 3], num_drafts=1), whole)


def check_experts(device, dtype, seed):
    case = ExpertCase(dtype, seed)
    want = case.run(reference)
    assert_close(case.run(TritonOps(device)), want, dtype, scale=2)
    if device.type == "cuda":  # see check_linear
        ops = TritonOps(device, deterministic=True)
        assert torch.equal(case.run(ops, slice(17, 18)), case.run(ops)[17:18])


def check_small_ops(device, dtype, seed):
    case = SmallOpsCase(dtype, seed)
    assert_close(case.run(TritonOps(device)), case.run(reference), dtype)


def check_sampling(device, dtype, seed):
    vocab_size = [2, 301, 9000][seed % 3]
    inputs = random_sampling_inputs(random.Random(seed), count=8, vocab_size=vocab_size)
    got = TritonOps(device).sample(*(moved(each, device) for each in inputs))
    assert got.tolist() == reference.sample(*inputs).tolist()


CHECKS = (
    check_norm,
    check_linear,
    check_lora,
    check_attention,
    check_fp8_attention,
    check_recurrent,
    check_experts,
    check_small_ops,
    check_sampling,
)
