"""The feed-forward half of a decoder layer."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_kernels.ops import Batch

# Any layer that transforms each token on its own, and so needs no cache.
FeedForward = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class MLP:
    up_proj: Linear  # includes the activation, and the gate if there is one
    down_proj: RowParallelLinear

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.up_proj(x, batch)
        return self.down_proj(x, batch)
