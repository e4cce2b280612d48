"""Chooses the back end."""

import importlib.util
import os
from typing import Any

import torch

from tailrace_kernels.ops import BackendError, Ops
from tailrace_kernels.reference import ReferenceOps


def resolve(backend: str) -> str:
    """Turn "auto" into "triton" if there is a GPU. Any other choice is returned unchanged."""
    return "triton" if backend == "auto" and torch.cuda.is_available() else backend


def load_ops(
    backend: str,
    threads: int,
    rank: int = 0,
    *,
    deterministic: bool = False,
    attention_library: str | None = None,
) -> Ops[Any]:
    """Load a back end, or raise ImportError with the reason why it cannot run here.

    Without a GPU, "auto" tries the native kernels and falls back to the reference, whose
    description then gives the reason. `rank` picks the GPU. A GPU or an attention library that
    cannot be used raises BackendError.
    """
    if resolve(backend) == "triton":
        device = triton_device(rank)
        from tailrace_kernels.gpu.backend import TritonOps

        return TritonOps(device, deterministic=deterministic, attention_library=attention_library)
    if attention_library:
        raise BackendError(f"--attention-backend {attention_library} needs a GPU: leave it out")
    if backend == "reference":
        return ReferenceOps()
    try:
        return load_native(threads)
    except ImportError as error:
        if backend != "auto":
            raise
        fallback = ReferenceOps()
        fallback.description += f" (several times slower; {error})"
        return fallback


def load_native(threads: int) -> Ops[Any]:
    if importlib.util.find_spec("_tailrace_cpu") is None:
        raise ImportError(
            "the native kernels were not built: install a C++20 compiler and reinstall Tailrace"
        )
    try:
        from tailrace_kernels.cpu import CpuOps
    except ImportError as error:
        raise ImportError(f"the native kernels did not load: {error}") from error
    return CpuOps(threads)


def triton_device(rank: int) -> torch.device:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ImportError("torch sees no CUDA device: check the driver, or use --backend cpu")
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)
