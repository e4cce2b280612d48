"""Measures a model from its config alone, by building it from tensors that have no values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.loading.context_length import trained_context
from tailrace_engine.loading.layer_loader import LayerLoader
from tailrace_engine.loading.weights import EmptyWeights
from tailrace_engine.models.base import Model
from tailrace_engine.models.registry import family_of
from tailrace_kernels.ops import Activation
from tailrace_kernels.quantize import GROUP
from tailrace_kernels.reference import Matrix, ReferenceOps

META = torch.device("meta")
SCALE_BYTES = 2  # for each group of quantized weights


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # without norms and biases, which are under a thousandth of the total
    cache_specs: Sequence[CacheSpec]


def measure_footprint(config: Any, dtype: torch.dtype, bits: int | None) -> Footprint:
    ops = CountingOps()
    loader = ShapeLoader(ops, EmptyWeights(dtype, META), bits=bits)
    model: Model = family_of(config.model_type)(config, loader, trained_context(config))
    return Footprint(round(ops.packed_bytes), model.cache_specs)


class ShapeLoader(LayerLoader):
    def rope(self, parameters: dict[str, Any], head_dim: int, max_positions: int) -> Tensor:
        """RoPE changes no size, so a kind that cannot be served can still be measured."""
        return torch.empty(max_positions, head_dim, device=META)


class CountingOps(ReferenceOps):
    """Adds up the memory that matrices would take, instead of packing them."""

    packed_bytes = 0.0

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Matrix:
        bytes_per_weight = bits / 8 + SCALE_BYTES / GROUP[bits] if bits else weight.itemsize
        self.packed_bytes += weight.numel() * bytes_per_weight
        return Matrix(weight, bias, activation)
