"""The native CPU back end. Its kernels are in kernels/csrc."""

from tailrace_kernels.cpu.backend import CpuOps

__all__ = ["CpuOps"]
