"""RMSNorm and LayerNorm."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_kernels.ops import Ops
from tailrace_kernels.params import Norm


@dataclass(frozen=True)
class NormLayer:
    ops: Ops[Any]
    params: Norm

    def __call__(self, x: Tensor, *, add: Tensor | None = None) -> Tensor:
        """Do `x += add` in place, and return the norm of the sum. One kernel does both."""
        return self.ops.norm(x, self.params, add)
