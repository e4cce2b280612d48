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
from tailrace_engine.loading.weights import EmptyWeights
from tailrace_engine.models.registry import family_of
from tailrace_kernels.ops import Stack
from tailrace_kernels.params import Activation, Rope
from tailrace_kernels.quantize import GROUP
from tailrace_kernels.reference import Matrix, ReferenceOps

META = torch.device("meta")
SCALE_BYTES = 2  # for each group of quantized weights


@dataclass(frozen=True)
class Footprint:
    """One rank's share. Norms and biases are left out, as under a thousandth of the total."""

    num_plain_weights: int  # which have the model's float type
    other_bytes: int  # of quantized matrices, and of routers, which are always float32
    cache_specs: Sequence[CacheSpec]

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.num_plain_weights * dtype.itemsize + self.other_bytes


def measure_footprint(config: Any, bits: int | None, shard: Shard | None = None) -> Footprint:
    """It raises a StartupError if the model cannot be split across the shard's ranks."""
    ops = CountingOps()
    loader = ShapeLoader(ops, EmptyWeights(torch.float16, META), shard or Shard(), bits=bits)
    model = family_of(config.model_type)(config, loader, trained_context(config))
    return Footprint(ops.num_plain_weights, round(ops.other_bytes), model.cache_specs)


class CountingOps(ReferenceOps):
    """Adds up the memory that matrices would take, instead of packing them."""

    num_plain_weights = 0
    other_bytes = 0.0
    copies = 1  # the matrices that each packed one stands for

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Matrix:
        count = self.copies * weight.numel()
        if bits:
            self.other_bytes += count * (bits / 8 + SCALE_BYTES / GROUP[bits])
        elif weight.is_meta:
            self.num_plain_weights += count
        else:
            self.other_bytes += count * weight.itemsize
        return Matrix(weight.to(META), bias, activation)


class ShapeLoader(LayerLoader):
    ops: CountingOps

    def ropes(self, config: Any, max_positions: int) -> Sequence[Rope | None]:
        """RoPE changes no size, so a kind that cannot be served can still be measured."""
        return [None for _ in range(config.num_hidden_layers)]

    def stack(self, indexes: range, pack_one: Callable[[int], Any]) -> Stack:
        """One matrix stands for all, since a model can have tens of thousands of experts."""
        self.ops.copies = len(indexes)
        packed = pack_one(indexes[0])
        self.ops.copies = 1
        return [packed]
