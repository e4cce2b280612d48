"""Builds wheels with the native kernels that run on any Linux with glibc 2.28 or later.

    python -m ops.wheels [PYTHON_VERSION...]

The compiler, an old glibc to link against and each Python come from conda-forge, so it needs no
container. The wheels are for this machine's architecture, and go to dist/.
"""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ops.kafka.toolchain import TOOLS, install

ROOT = Path(__file__).parent.parent
PYTHON_VERSIONS = "3.11", "3.12", "3.13", "3.14"
GLIBC = "2.28"
MACHINE = platform.machine()
SUBDIR = "linux-64" if MACHINE == "x86_64" else f"linux-{MACHINE}"
COMPILER = f"gxx_impl_{SUBDIR} 14.*", f"sysroot_{SUBDIR} {GLIBC}.*", "auditwheel", "patchelf", "uv"


def environment(name: str, *specs: str) -> Path:
    """Return the bin folder of a conda environment, which is installed once."""
    prefix = TOOLS / name
    if not (prefix / "installed").exists():
        print(f"Installing {', '.join(specs)} from conda-forge", file=sys.stderr)
        asyncio.run(install(prefix, *specs))
        (prefix / "installed").touch()
    return prefix / "bin"


def python_for(version: str) -> Path:
    return environment(f"wheel-python-{version}", f"python {version}.*") / "python"


def build(python_version: str, folder: Path) -> Path:
    tools = environment("wheel-compiler", *COMPILER)
    python = python_for(python_version)
    variables = os.environ | {
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
        "CXX": str(tools / f"{MACHINE}-conda-linux-gnu-g++"),
        # An old system's C++ library lacks what C++20 needs. Ours must stay private to the module.
        "LDFLAGS": "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL",
    }
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, "plain")
        portable = Path(scratch, "portable")
        command = ["uv", "build", "--wheel", "--python", str(python), "--out-dir", str(plain)]
        subprocess.run(command, cwd=ROOT, env=variables, check=True)
        # auditwheel refuses a wheel that needs a newer system, or whose kernels did not build.
        [wheel] = plain.glob("*.whl")
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
        command = [
            "auditwheel",
            "repair",
            "--only-plat",
            f"--plat={tag}",
            f"--wheel-dir={portable}",
        ]
        subprocess.run([*command, str(wheel)], env=variables, check=True)
        [wheel] = portable.glob("*.whl")
        folder.mkdir(exist_ok=True)
        return Path(shutil.copy(wheel, folder))


if __name__ == "__main__":
    for version in sys.argv[1:] or PYTHON_VERSIONS:
        print(build(version, ROOT / "dist"))
