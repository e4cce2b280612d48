"""NEON under emulation, and AVX-512's geometry, against the portable build.

test_native.py holds the portable build to the reference, and runs AVX-512 where the CPU has it.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
SOURCE = HERE.parents[1] / "kernels" / "csrc"
COMMON = "-std=c++20", "-ffp-contract=off", "-pthread", "-w", "-DTAILRACE_ISA=checked"


def results(folder, compiler, *flags, runner=()):
    if missing := [tool for tool in (compiler, *runner) if not shutil.which(tool)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing[0]} is not installed")
    files = HERE / "driver.cpp", SOURCE / "pool.cpp"
    subprocess.run(
        [compiler, *COMMON, *flags, "-I", SOURCE, *files, "-o", folder / "a"], check=True
    )
    return np.array(subprocess.check_output([*runner, folder / "a"]).split(), float)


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
