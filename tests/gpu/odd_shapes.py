"""Each Triton kernel against the reference, on seeded random shapes that no real model has."""

import random
from dataclasses import replace

import torch

from tailrace_kernels.params import Norm
from tailrace_kernels.reference import ReferenceOps
from tests.gpu.target import TOLERANCES, assert_close
from tests.kernels.cases import LoraCase, ints, random_sampling_inputs, rounded
from tests.kernels.layer_cases import (
    ACTIVATIONS,
    AttentionCase,
    ExpertCase,
    ImageAttentionCase,
    RecurrentCase,
    SmallOpsCase,
    moved,
)

TILED_RECURRENCE_TOLERANCE = TOLERANCES[torch.bfloat16]  # its products are bfloat16 in any model
reference = ReferenceOps()


def check_norm(target, dtype, seed):
    device = target.device
    width = random.Random(seed).choice([15, 64, 77, 1030])
    norm = Norm(torch.randn(width), 1e-5, bias=torch.randn(width) if seed % 2 else None)
    x, residual = (torch.randn(2, 3, width) + 1).to(dtype).float()
    for add in None, residual:
        device_x = x.to(device, dtype, copy=True)
        device_add = None if add is None else add.to(device, dtype)
        got = target.ops().norm(device_x, moved(norm, device), device_add)
        assert_close(got, reference.norm(x, norm, add), TOLERANCES[dtype])
        assert_close(device_x, x, TOLERANCES[dtype])


def check_linear(target, dtype, seed):
    pick = random.Random(seed)
    activation = ACTIVATIONS[seed % len(ACTIVATIONS)]
    for bits, deterministic in (None, False), (None, True), (8, False), (4, False), (4, True):
        ops = target.ops(deterministic=deterministic)
        rows = pick.choice([1, 7, 70, 130])
        inputs = pick.choice([33, 128, 200, 1100])
        outputs = 2 * pick.randint(8, 70)
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
        bias = torch.randn(outputs).to(dtype).float() if pick.random() < 0.5 else None
        x = torch.randn(rows, inputs).to(target.device, dtype)
        packed = ops.pack(rounded(weight, bits, ops), bias, activation)
        got = ops.linear(x, packed)
        want = reference.linear(
            x.float().cpu(), reference.pack(rounded(weight, bits, ops), bias, activation)
        )
        assert_close(got, want, TOLERANCES[dtype])
        if deterministic:
            assert torch.equal(ops.linear(x[-1:].clone(), packed)[0], got[-1])


def check_lora(target, dtype, seed):
    device = target.device
    ops = target.ops(deterministic=True)
    case = LoraCase(dtype, ACTIVATIONS[seed % 3], bits=[None, 8, 4][seed // 2 % 3])
    x = case.x.to(device, dtype)
    base = case.pack_base(ops)
    adapted = ops.pack_lora(base, case.updates)
    got = ops.linear(x, adapted, moved(case.batch, device))
    assert_close(got, case.expected(), TOLERANCES[dtype])
    assert torch.equal(got[case.unadapted], ops.linear(x, base)[case.unadapted])

    others_changed = replace(case.batch, adapters=ints([2, 1, 2, 2, 0, 0]))
    again = ops.linear(x, adapted, moved(others_changed, device))
    assert torch.equal(again[case.batch.rows == 1], got[case.batch.rows == 1])
    alone = ops.linear(x[30:31].clone(), adapted, moved(case.batch_of([30]), device))
    assert torch.equal(alone[0], got[30])


def check_attention(target, dtype, seed):
    """Its cache is full of NaN, so a read of a slot that was never written shows."""
    lengths = target.pick(AttentionCase.LENGTHS, (1, 17, 67))
    case = AttentionCase(dtype, seed, lengths=lengths)
    if target.is_tiny and case.layer.num_heads > 64:  # the interpreter runs one program at a time
        case = AttentionCase(dtype, seed, lengths=(1, 19))
    compare_attention(target, case)


def check_image_attention(target, dtype, seed):
    lengths = target.pick(AttentionCase.LENGTHS, (1, 50))
    compare_attention(target, ImageAttentionCase(dtype, seed % 4, lengths))


def compare_attention(target, case):
    dtype = case.dtype
    want = case.run(reference, case.random_cuts)
    tiles = target.short_spans(multiprocessors=6)
    assert_close(case.run(target.ops(tiles=tiles), case.random_cuts), want, TOLERANCES[dtype])

    # With one multiprocessor few tiles are split, and with many all of them are.
    few = target.ops(tiles=target.short_spans(multiprocessors=1), deterministic=True)
    many = target.ops(tiles=tiles, deterministic=True)
    got = case.run(few, case.random_cuts)
    assert_close(got, want, TOLERANCES[dtype])
    assert torch.equal(case.run(many, case.decode_cuts), got)


def check_recurrent(target, dtype, seed):
    case = RecurrentCase(dtype, seed)
    want = case.run(reference, chunk=30)
    stepwise = target.ops(deterministic=True)
    whole = case.run(stepwise, chunk=30)
    assert_close(whole, want, TOLERANCES[dtype])
    assert torch.equal(case.run(stepwise, chunk=[1, 3, 8][seed % 3], num_drafts=1), whole)

    tolerance = TOLERANCES[dtype] if dtype == torch.float32 else TILED_RECURRENCE_TOLERANCE
    assert_close(case.run(target.ops(), chunk=19, num_drafts=2), want, tolerance)


def check_experts(target, dtype, seed):
    case = ExpertCase(dtype, seed)
    assert_close(case.run(target.ops()), case.run(reference), TOLERANCES[dtype])
    ops = target.ops(deterministic=True)
    assert torch.equal(case.run(ops, slice(17, 18)), case.run(ops, slice(10, 20))[7:8])


def check_small_ops(target, dtype, seed):
    case = SmallOpsCase(dtype, seed)
    assert_close(case.run(target.ops()), case.run(reference), TOLERANCES[dtype])


def check_sampling(target, dtype, seed):
    vocab_size = [2, 301, 9000][seed % 3]
    inputs = random_sampling_inputs(random.Random(seed), count=8, vocab_size=vocab_size)
    got = target.ops().sample(*(moved(each, target.device) for each in inputs))
    assert got.tolist() == reference.sample(*inputs).tolist()


CHECKS = (
    check_norm,
    check_linear,
    check_lora,
    check_attention,
    check_image_attention,
    check_recurrent,
    check_experts,
    check_small_ops,
    check_sampling,
)
