"""NEON under emulation, and AVX-512's geometry, against the portable build.

test_native.py holds the portable build to the reference, and runs AVX-512 where the CPU has it.
"""

import os
import platform
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tailrace_kernels.cpu.layout import PanelLayout
from tests.kernels.formats import FORMATS, exact_inputs, random_quantized

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "kernels" / "csrc"
COMMON = "-std=c++20", "-ffp-contract=off", "-pthread", "-w", "-DTAILRACE_ISA=checked"


def build_and_run(folder, driver, compiler, *flags, runner=(), stdin=b""):
    if missing := [tool for tool in (compiler, *runner) if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed")
    files = HERE / driver, SOURCE / "pool.cpp"
    subprocess.run(
        [compiler, *COMMON, *flags, "-I", SOURCE, *files, "-o", folder / "a"], check=True
    )
    return subprocess.check_output([*runner, folder / "a"], input=stdin)


def results(folder, *build, runner=()):
    return np.array(build_and_run(folder, "driver.cpp", *build, runner=runner).split(), float)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    found = results(tmp_path_factory.mktemp("portable"), "g++")
    assert np.isfinite(found).all()
    assert len(np.unique(found)) > 50_000
    return found


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the baseline is built for x86-64")
@pytest.mark.parametrize(
    ("build", "runner"),
    # Without AVX-512, 16 lanes are spelt out one by one, and optimizing that takes minutes.
    [
        (["g++", "-DTAILRACE_WIDE"], []),
        (["aarch64-linux-gnu-g++", "-static", "-O1"], ["qemu-aarch64"]),
    ],
    ids=["16 lanes", "NEON"],
)
def test_the_same_numbers(tmp_path, portable, build, runner):
    got = results(tmp_path, *build, runner=runner)
    np.testing.assert_allclose(got, portable, atol=1e-3, rtol=1e-4)


def describe(weight, lanes, x):
    """Return a case as quantized_driver.cpp reads it."""
    panels = PanelLayout(lanes, is_gated=False).quantized(weight).contiguous()
    multipliers = getattr(weight.multipliers, "dtype", None)
    numbers = [
        ["int4", "int5", "int6", "int8", "fp4", "iq4", "fp8"].index(weight.kind),
        [None, torch.int8, torch.float8_e4m3fn].index(multipliers),
        2 if weight.mins is not None else int(weight.zeros is not None),
        [torch.float32, torch.float16, torch.bfloat16].index(weight.scales.dtype),
        weight.group_size,
        weight.block_size,
        weight.zero,
        *weight.shape,
        *panels.shape,
        len(x),
    ]
    return struct.pack("12i", *numbers) + panels.numpy().tobytes() + x.numpy().tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they are built on x86-64")
@pytest.mark.parametrize(
    ("lanes", "build", "runner"),
    [
        (16, ["g++", "-DTAILRACE_WIDE"], []),
        (4, ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]),
        (
            4,
            ["aarch64-linux-gnu-g++", "-static", "-march=armv8.2-a+dotprod+bf16"],
            ["qemu-aarch64"],
        ),
    ],
    ids=["16 lanes", "NEON", "NEON with dot products and bfloat16"],
)
def test_quantized_products_match_the_reference(tmp_path, lanes, build, runner):
    torch.manual_seed(0)
    weights = [random_quantized(name, 75, 320) for name in FORMATS]
    weights = [replace(each, input_order=None, input_scales=None) for each in weights]
    cases = [(weight, exact_inputs(tokens, weight)) for weight in weights for tokens in (1, 2, 9)]
    stdin = b"".join(describe(weight, lanes, x) for weight, x in cases)
    output = build_and_run(tmp_path, "quantized_driver.cpp", *build, runner=runner, stdin=stdin)
    want = torch.cat([(x @ weight.restore().T).flatten() for weight, x in cases])
    np.testing.assert_allclose(np.frombuffer(output, np.float32), want, atol=1e-3)
