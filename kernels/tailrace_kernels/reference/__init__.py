"""The back end in plain torch. It is slow and simple, and the others are tested against it."""

from tailrace_kernels.reference.backend import Matrix, ReferenceOps

__all__ = ["Matrix", "ReferenceOps"]
