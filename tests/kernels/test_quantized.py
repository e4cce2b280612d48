"""Quantized matrices of every format, and the native kernels on them."""

import random
from dataclasses import replace

import pytest
import torch

from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.params import Routing, is_gated
from tailrace_kernels.quantize import BITS_PER_WEIGHT, quantize, with_flat_scales
from tailrace_kernels.quantized_weight import (
    MixedWeight,
    QuantizedWeight,
    restore,
    stack_rows,
    with_zero_rows,
)
from tailrace_kernels.reference import ReferenceOps
from tests.kernels.cases import LoraCase, ints
from tests.kernels.formats import FORMATS, exact_inputs, random_quantized
from tests.kernels.layer_cases import ACTIVATIONS

reference = ReferenceOps()
every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture
def ops(instruction_set):
    torch.manual_seed(0)
    return CpuOps(2, instruction_set)


def relative_error(got, want):
    return float((got - want).norm() / want.norm())


@every_format
def test_products_match_the_reference_and_are_free_of_the_batch(ops, name):
    pick = random.Random(0)
    for tokens in [*range(1, 10), 13, 301]:
        activation = ACTIVATIONS[tokens % len(ACTIVATIONS)]
        outputs = pick.randint(1, 150) * (2 if is_gated(activation) else 1)
        weight = random_quantized(name, outputs, pick.choice([1, 33, 512, 700]))
        bias = torch.randn(outputs) if tokens % 2 else None
        x = exact_inputs(tokens, weight)
        packed = ops.pack(weight, bias, activation)
        got = ops.linear(x, packed)
        want = reference.linear(x, reference.pack(weight, bias, activation))
        torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)
        assert torch.equal(ops.linear(x[-1:], packed), got[-1:])


@every_format
def test_an_outlier_costs_only_its_own_group_precision(ops, name):
    weight = random_quantized(name, 64, 2048)
    x = torch.randn(9, 2048)
    x[:, 77] = 30
    assert relative_error(ops.linear(x, ops.pack(weight)), x @ weight.restore().T) < 0.01


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K", "Q8_0", "MXFP4", "IQ4_XS"])
@pytest.mark.parametrize("tokens", [1, 7])
def test_the_largest_codes_and_inputs_do_not_overflow(ops, name, tokens):
    weight = random_quantized(name, 32, 256)
    largest = {"int8": 128, "fp4": 7, "iq4": 0}.get(weight.kind, (1 << weight.bits) - 1)
    weight.codes.fill_(largest)
    for sign in 1, -1:
        x = torch.full((tokens, 256), float(sign))
        assert relative_error(ops.linear(x, ops.pack(weight)), x @ weight.restore().T) < 1e-5


@every_format
def test_an_embedding_table_may_be_quantized(ops, name):
    table = random_quantized(name, 77, 300)
    got = ops.embed(ints(list(range(77))), ops.pack(table))
    torch.testing.assert_close(got, table.restore(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_matrix_may_mix_formats_under_a_bias_an_activation_and_adapters(ops, activation):
    case = LoraCase(torch.float32, activation)
    rows, inputs = case.weight.shape
    parts = [random_quantized("Q8_0", 21, inputs), random_quantized("FP8", 40, inputs)]
    case.weight = stack_rows([*parts, case.weight[: rows - 61]])
    assert isinstance(case.weight, MixedWeight)
    got, want = (
        each.linear(case.x, each.pack_lora(case.pack_base(each), case.updates), case.batch)
        for each in (ops, reference)
    )
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)


def test_each_expert_may_have_its_own_formats(ops):
    names = list(FORMATS)
    ups = [
        stack_rows([random_quantized(name, 40, 96), random_quantized(other, 40, 96)])
        for name, other in zip(names, sorted(names), strict=True)
    ]
    downs = [random_quantized(name, 96, 40) for name in names]
    x = torch.randn(30, 96)
    logits = torch.randn(30, len(names))

    def run(ops, tokens=slice(None)):
        up = ops.stack([ops.pack(each, activation="swiglu") for each in ups])
        down = ops.stack([ops.pack(each) for each in downs])
        return ops.experts(x[tokens], logits[tokens], Routing(top_k=2), up, down)

    assert relative_error(run(ops), run(reference)) < 0.02
    assert torch.equal(run(ops, slice(7, 8)), run(ops)[7:8])


@every_format
def test_selecting_rows_and_inputs_rounds_nothing(name):
    weight = random_quantized(name, 10, 700)
    whole = weight.restore()
    assert torch.equal(weight[1:8:2].restore(), whole[1:8:2])
    assert torch.equal(with_zero_rows(weight, 2).restore(), torch.cat([whole, torch.zeros(2, 700)]))
    for inputs in torch.arange(256, 700), torch.arange(300, 333), torch.randperm(700)[:500]:
        assert torch.equal(weight.select_inputs(inputs).restore(), whole[:, inputs])


def test_a_shard_of_whole_blocks_keeps_only_those_and_needs_no_order():
    shard = random_quantized("Q4_K", 10, 1024).select_inputs(torch.arange(512, 768))
    assert shard.codes.shape == (10, 256)
    assert shard.input_order is None


def test_only_neighbours_of_one_format_and_order_are_joined():
    a, b = (random_quantized("Q4_K", 3, 256) for _ in range(2))
    c, d = (random_quantized("GPTQ 8 desc_act", 3, 256) for _ in range(2))
    assert isinstance(stack_rows([a, b]), QuantizedWeight)
    matrices = [a, b, c, c, d, torch.randn(2, 256), torch.randn(1, 256)]
    stacked = stack_rows(matrices)
    assert [len(part) for part in stacked.parts] == [6, 6, 3, 3]
    assert torch.equal(restore(stacked), torch.cat([restore(each) for each in matrices]))


def test_sizes_that_the_kernels_would_misread_are_refused():
    weight = random_quantized("Q4_K", 4, 512)
    for change in {"block_size": 128}, {"block_size": 96}, {"kind": "int6"}, {"inputs": 513}:
        with pytest.raises(ValueError, match=r"cannot have|shape|whole groups"):
            replace(weight, **change)


@pytest.mark.parametrize(
    ("kind", "max_error"),
    [("int8", 0.007), ("fp8", 0.03), ("int6", 0.02), ("int5", 0.045), ("int4", 0.087)],
)
def test_rounding_normal_weights(kind, max_error):
    weight = torch.randn(1100, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[0] = 0
    quantized = quantize(weight, kind)
    assert relative_error(quantized.restore(), weight.float()) < max_error
    assert quantized.restore()[0].abs().max() == 0
    assert 8 * quantized.packed_bytes / weight.numel() == BITS_PER_WEIGHT[kind]
    assert torch.equal(with_flat_scales(quantized).restore(), quantized.restore())


def test_a_boosted_input_is_rounded_more_finely():
    weight = torch.randn(500, 100, generator=torch.Generator().manual_seed(0))
    boosts = torch.ones(100)
    boosts[7] = 4
    plain, boosted = (quantize(weight, "int4", each).restore() - weight for each in (None, boosts))
    assert boosted[:, 7].norm() < plain[:, 7].norm() / 2.5
    assert boosted[:, 32:].norm() < 1.01 * plain[:, 32:].norm()
