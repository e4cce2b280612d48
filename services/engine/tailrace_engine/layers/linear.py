"""Matrix products, split across the ranks of a tensor-parallel model."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.layers.shard import Shard
from tailrace_kernels.ops import Batch, Ops


@dataclass
class Linear:
    """Computes activation(W x + bias), with the LoRA update of each token's own adapter."""

    ops: Ops[Any]
    weight: Any  # packed, together with its bias, its activation and its adapters, which may change

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.linear(x, self.weight, batch)


@dataclass(frozen=True)
class RowParallelLinear:
    """A product whose inputs are split across ranks. Every rank gets the sum of their results."""

    local: Linear
    shard: Shard

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        output = self.local(x, batch)
        self.shard.all_reduce(self.local.ops, output)
        return output
