"""Chooses the back end."""

import importlib.util
from typing import Any

from tailrace_kernels.ops import Ops
from tailrace_kernels.reference import ReferenceOps


def load_ops(backend: str, threads: int) -> Ops[Any]:
    """Return "cpu", "reference", or for "auto" the best that loads, whose description says why.

    Raises ImportError if "cpu" was asked for and cannot be had.
    """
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
