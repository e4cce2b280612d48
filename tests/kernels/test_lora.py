"""LoRA in the reference and in the native kernels. tests/gpu checks the Triton kernels."""

from dataclasses import replace

import pytest
import torch

from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.params import LoraUpdate
from tailrace_kernels.reference import ReferenceOps
from tests.kernels.cases import LoraCase, ints


def bits_of(tensor):
    return tensor.view(torch.int32)


def test_the_reference_equals_a_matrix_with_the_adapter_merged_in():
    case = LoraCase(torch.float32, "swiglu")
    reference = ReferenceOps()
    got = case.expected()
    for adapter in range(6):
        merged = case.weight.clone()
        for update in case.updates:
            if update.adapter == adapter:
                merged[update.first_output :][: len(update.b)] += update.b @ update.a
        is_own = case.batch.rows == adapter
        want = reference.linear(case.x[is_own], reference.pack(merged, case.bias, "swiglu"))
        torch.testing.assert_close(got[is_own], want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ["none", "gelu", "swiglu"])
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_each_token_gets_its_own_adapter(instruction_set, dtype, activation, bits):
    ops = CpuOps(2, instruction_set)
    case = LoraCase(dtype, activation, bits)
    base = case.pack_base(ops)
    got = ops.linear(case.x, ops.pack_lora(base, case.updates), case.batch)
    tolerance = 1e-3 if bits else 5e-5
    torch.testing.assert_close(got, case.expected(), atol=tolerance, rtol=tolerance)
    without_adapters = ops.linear(case.x, base)
    assert torch.equal(bits_of(got[case.unadapted]), bits_of(without_adapters[case.unadapted]))


def test_bits_do_not_depend_on_the_batch_the_threads_or_other_adapters(instruction_set):
    case = LoraCase(torch.bfloat16, "swiglu")

    def run(threads, group_size, updates=case.updates):
        ops = CpuOps(threads, instruction_set)
        adapted = ops.pack_lora(case.pack_base(ops), updates)
        groups = torch.arange(len(case.x)).split(group_size)
        outputs = [ops.linear(case.x[group], adapted, case.batch_of(group)) for group in groups]
        return bits_of(torch.cat(outputs))

    whole = run(threads=1, group_size=len(case.x))
    for threads, group_size in (1, 1), (3, 1), (2, 4), (3, 7), (2, len(case.x)):
        assert torch.equal(run(threads, group_size), whole)
    only_first = [update for update in case.updates if update.adapter == 1]
    is_first = case.batch.rows == 1
    assert torch.equal(run(1, 5, only_first)[is_first], whole[is_first])


def test_a_broken_adapter_does_not_reach_other_tokens(instruction_set):
    ops = CpuOps(2, instruction_set)
    case = LoraCase(torch.float32)
    broken = LoraUpdate(3, a=torch.full((2, 150), torch.nan), b=torch.ones(150, 2))
    adapted = ops.pack_lora(case.pack_base(ops), [*case.updates, broken])
    got = ops.linear(case.x, adapted, case.batch)
    assert torch.equal(got.isnan().any(dim=1), case.batch.rows == 3)


def test_wanted_tokens_keep_their_adapters_when_others_are_skipped(instruction_set):
    ops = CpuOps(2, instruction_set)
    case = LoraCase(torch.float32, "gelu")
    adapted = ops.pack_lora(case.pack_base(ops), case.updates)
    wanted = ints([token % 9 == 0 for token in range(len(case.x))])
    with ops.skip_unneeded(wanted):
        got = ops.linear(case.x, adapted, case.batch)
    assert torch.equal(got[wanted == 1], ops.linear(case.x, adapted, case.batch)[wanted == 1])


def test_a_replay_reads_the_adapters_of_the_current_step():
    ops = CpuOps(2)
    case = LoraCase(torch.float32)
    adapted = ops.pack_lora(case.pack_base(ops), case.updates)
    replay = ops.capture(lambda batch: ops.linear(case.x, adapted, batch), case.batch)
    case.batch.adapters.copy_(ints([4, 0, 1, 2, 5, 1]))
    assert torch.equal(replay(20), ops.linear(case.x, adapted, case.batch)[:20])


@pytest.mark.parametrize("ops", [ReferenceOps(), CpuOps(1)], ids=["reference", "native"])
def test_misuse_is_refused(ops):
    base = ops.pack(torch.ones(6, 4))
    update = LoraUpdate(1, a=torch.ones(2, 4), b=torch.ones(3, 2), first_output=3)
    with pytest.raises(ValueError, match="numbered from 1"):
        ops.pack_lora(base, [replace(update, adapter=0)])
    for change in {"first_output": 4}, {"a": torch.ones(2, 5)}, {"b": torch.ones(3, 1)}:
        with pytest.raises(ValueError, match=r"does not fit a matrix of shape \[6, 4\]"):
            ops.pack_lora(base, [replace(update, **change)])
    with pytest.raises(ValueError, match="needs a batch"):
        ops.linear(torch.ones(1, 4), ops.pack_lora(base, [update]))
    assert ops.linear(torch.ones(1, 4), ops.pack_lora(base, [])).tolist() == [[4] * 6]
