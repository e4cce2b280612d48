"""What Triton's compiler makes of the kernels. It needs a process with the interpreter off."""

import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # by architecture
# Their loops stream a cache or weights, so no load in them may block.
STREAMING_KERNELS = {"attend", "grouped_matmul", "lora_shrink", "matmul"}
TENSOR_CORE_KERNELS = {*STREAMING_KERNELS, "lora_expand", "tiled_recurrence"}
OTHER_KERNELS = {
    "activate",
    "add_norm",
    "arrange_inputs",
    "combine",
    "conv",
    "dequantize",
    "mask_logits",
    "merge_parts",
    "pointwise",
    "rope_and_cache",
    "route",
    "sample",
    "stepwise_recurrence",
    "sum_splits",
}
THREADS_PER_WARP = 32


def run_without_interpreter(module, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # debug information only slows the compiler
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.check_output(command, env=environment)
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module", params=SHARED_MEMORY_BYTES)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(arch):
    return run_without_interpreter("tests.gpu.compile", arch)


def on_tensor_cores(kernels):
    """A router is float32, which tensor cores would round."""
    return [
        each for each in kernels if each["name"] in TENSOR_CORE_KERNELS and not each["is_float32"]
    ]


@pytest.mark.timeout(600)
def test_every_kernel_compiles_and_fits(arch, kernels):
    assert {kernel["name"] for kernel in kernels} == TENSOR_CORE_KERNELS | OTHER_KERNELS
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY_BYTES[arch], kernel
        assert kernel["fuses_floats"], kernel


def test_a_kernel_that_starts_early_waits_for_its_inputs(arch, kernels):
    for kernel in kernels:
        assert kernel["starts_early"] == kernel["waits_for_inputs"] == (arch >= 90), kernel


def test_attention_and_products_use_tensor_cores_load_asynchronously_and_do_not_spill(kernels):
    for kernel in on_tensor_cores(kernels):
        assert {"HMMA", "HGMMA"} & kernel["loop"].keys(), kernel
        assert "LDGSTS" in kernel["loop"], kernel
        assert kernel["spilled_bytes"] == 0, kernel
        if kernel["name"] in STREAMING_KERNELS:
            assert "LDG" not in kernel["loop"], kernel
            assert kernel["copies_in_flight"] >= 2, kernel


def test_a_quantized_weight_takes_few_instructions(kernels):
    """With more, unpacking and not memory would bound a decode on an H100."""
    budgets = {4: 6, 8: 8}  # by bits
    checked = set()
    for kernel in on_tensor_cores(kernels):
        constants = kernel["constants"]
        if constants.get("BITS") in budgets and constants["BLOCK_M"] == 16:
            weights = constants["BLOCK_N"] * constants["BLOCK_K"]
            instructions = sum(kernel["loop"].values()) * kernel["warps"] * THREADS_PER_WARP
            assert instructions / weights < budgets[constants["BITS"]], kernel
            checked.add(constants["BITS"])
    assert checked == {4, 8}


def test_serving_needs_no_variant_that_start_up_did_not_warm():
    [by_family] = run_without_interpreter("tests.gpu.variants")
    assert len(by_family) == 5
    for variants in by_family.values():
        assert variants["used"] > 10
        assert variants["cold"] == []
