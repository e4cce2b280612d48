"""A mixture of experts (MoE): each token goes through a few of many MLPs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.layers.linear import Linear
from tailrace_engine.layers.mlp import FeedForward
from tailrace_engine.layers.shard import Shard
from tailrace_kernels.ops import Batch, Ops, Stack
from tailrace_kernels.params import Routing


@dataclass(frozen=True)
class Experts:
    """Every rank holds a slice of every expert, so all ranks have the same amount of work."""

    ops: Ops[Any]
    routing: Routing
    up: Stack
    down: Stack
    shard: Shard

    def __call__(self, x: Tensor, router_logits: Tensor) -> Tensor:
        output = self.ops.experts(x, router_logits, self.routing, self.up, self.down)
        self.shard.all_reduce(self.ops, output)
        return output


@dataclass(frozen=True)
class SparseMoE:
    router: Linear
    experts: Experts

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, self.router(x, batch))


@dataclass(frozen=True)
class WithSharedExpert:
    """Adds an MLP that every token goes through."""

    ops: Ops[Any]
    routed: FeedForward
    shared: FeedForward

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.add(self.routed(x, batch), self.shared(x, batch))
