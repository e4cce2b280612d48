"""Triton's compiler with no GPU. Launches are specialized by Triton itself, and never run."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction


class OfflineDriver(NamedTuple):
    arch: int

    def get_current_device(self):
        return self.arch  # Triton keeps its kernels by device, so each architecture has its own

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


@contextmanager
def compiled_kernels(arch, device, is_wanted=lambda name, arguments: True):
    """Yield a dictionary, which gains the compiled code of each variant that is launched."""
    kernels = {}
    run = JITFunction.run

    def compile_only(function, *arguments, warmup, **named):
        for name, value in named.items():
            if torch.is_tensor(value):
                assert value.device == device, f"{name} is on {value.device}"
                assert value[:1].is_contiguous(), name
        if not is_wanted(function.__name__, named):
            return
        kernel = run(function, *arguments, warmup=True, **named)
        if kernel:
            kernels[kernel.hash] = kernel

    driver.set_active(OfflineDriver(arch))
    with patch.object(JITFunction, "run", compile_only):
        yield kernels


@contextmanager
def launched_variants(arch):
    """Yield a set, which gains a name for each variant that is launched. Nothing is compiled."""
    variants = set()

    def note(*, key, fn, **_):
        variants.add(f"{fn.name} {key}")
        return True  # tells Triton not to compile it

    with compiled_kernels(arch, torch.device("cpu")), knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = note
        yield variants


def cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(kernel):
    """Return what a thread uses, by name. REG is its registers, and STACK the bytes it spills."""
    usage = cuobjdump(kernel, "--dump-resource-usage")
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}


def instructions(kernel):
    """Return the machine code as (address, text) pairs."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.+?) *;", cuobjdump(kernel, "--dump-sass"))
    return [(int(address, 16), text) for address, text in lines]


def tensor_core_loop(kernel):
    """Return the opcodes of the shortest loop that uses tensor cores, or none if no loop does."""
    code = instructions(kernel)
    loops = []
    for end, text in code:
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        if branch:
            start = int(branch[1], 16)
            body = [opcode(each) for address, each in code if start <= address <= end]
            if any(each.startswith(("HMMA", "HGMMA")) for each in body):
                loops.append(body)
    return min(loops, key=len, default=[])


def opcode(text):
    return re.sub(r"^@!?\w+ +", "", text).split()[0]
