"""Measures a model from its config alone, by building it from tensors that have no values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.context_length import trained_context
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.quantized.scheme import Scheme
from tailrace_engine.loading.rounding import Role, Rounding
from tailrace_engine.loading.weights import EmptyWeights
from tailrace_engine.models.registry import family_of
from tailrace_kernels.ops import Stack
from tailrace_kernels.params import Activation, Rope
from tailrace_kernels.quantize import BITS_PER_WEIGHT, TargetKind
from tailrace_kernels.quantized_weight import UniformWeight, Weight, stack_rows
from tailrace_kernels.reference import Matrix, ReferenceOps

META = torch.device("meta")


@dataclass(frozen=True)
class Footprint:
    """One rank's share. Norms and biases are left out, as under a thousandth of the total."""

    num_plain_weights: int  # which have the model's float type
    other_bytes: int  # of quantized matrices, and of routers, which are always float32
    cache_specs: Sequence[CacheSpec]

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.num_plain_weights * dtype.itemsize + self.other_bytes


def measure_footprint(
    config: Any,
    method: TargetKind | None = None,
    shard: Shard | None = None,
    scheme: Scheme | None = None,
) -> Footprint:
    """It raises a StartupError if the model cannot be split across the shard's ranks.

    For a checkpoint that is quantized by a `scheme`, it is an estimate that errs on the low side.
    """
    ops = CountingOps()
    weights = EmptyWeights(torch.float16, META)
    loader = ShapeLoader(ops, weights, shard or Shard(), rounding=Rounding(method), scheme=scheme)
    model = family_of(config.model_type)(config, loader, trained_context(config))
    return Footprint(ops.num_plain_weights, round(ops.other_bytes), model.cache_specs)


class CountingOps(ReferenceOps):
    """Adds up the memory that matrices would take, instead of packing them."""

    num_plain_weights = 0
    other_bytes = 0.0
    copies = 1  # the matrices that each packed one stands for

    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Matrix:
        assert isinstance(weight, Tensor)
        count = self.copies * weight.numel()
        if weight.is_meta:
            self.num_plain_weights += count
        else:
            self.other_bytes += count * weight.itemsize
        return Matrix(weight.to(META), bias, activation)


@dataclass(frozen=True)
class ShapeLoader(LayerLoader):
    ops: CountingOps
    scheme: Scheme | None = None

    def pack(
        self,
        name: str,
        read: Callable[[], Sequence[UniformWeight]],
        role: Role,
        bias: Tensor | None = None,
        activation: Activation = "none",
    ) -> Matrix:
        weight = stack_rows(read())
        assert isinstance(weight, Tensor)
        bits = self._bits(role)
        if bits is None:
            return self.ops.pack(weight, bias, activation)
        self.ops.other_bytes += self.ops.copies * weight.numel() * bits / 8
        return Matrix(weight, bias, activation)

    def _bits(self, role: Role) -> float | None:
        if self.scheme is None:
            kind = self.rounding.kind(role)
            return BITS_PER_WEIGHT[kind] if kind else None
        is_plain = role in (Role.EXACT, Role.VOCABULARY) and self.scheme.layout != "gguf"
        return None if is_plain else self.scheme.bits

    def ropes(self, config: Any, max_positions: int) -> Sequence[Rope | None]:
        """RoPE changes no size, so a kind that cannot be served can still be measured."""
        return [None for _ in range(config.num_hidden_layers)]

    def stack(self, indexes: range, pack_one: Callable[[int], Any]) -> Stack:
        """One matrix stands for all, since a model can have tens of thousands of experts."""
        self.ops.copies = len(indexes)
        packed = pack_one(indexes[0])
        self.ops.copies = 1
        return [packed]
