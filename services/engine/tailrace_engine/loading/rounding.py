"""Decides how `--quantization` rounds each matrix, from the weights alone.

Most of a 4-bit model's error comes from a few inputs whose activations are very large. No data is
needed to find them, because training leaves a mark on their columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from tailrace_kernels.ops import Ops
from tailrace_kernels.quantize import TargetKind, quantize, with_flat_scales
from tailrace_kernels.quantized_weight import (
    QuantizedWeight,
    UniformWeight,
    Weight,
    join_tensors,
    stack_rows,
)

MIN_BOOST = 1 / 4
MAX_BOOST = 16
PEAK_EXPONENT = 0.75  # measured; 0.5 protects the largest activations too little
ROWS_AT_ONCE = 256


class Role(Enum):
    """What a matrix does, as far as that changes how it is best rounded."""

    QKV_OR_UP = auto()  # it reads the residual, and its last rows are V or an up projection
    DOWN = auto()  # it reads an MLP's hidden units
    VOCABULARY = auto()  # an embedding table or the output head
    OTHER = auto()
    EXACT = auto()  # it is small and sensitive, so it is never rounded


@dataclass(frozen=True)
class Rounding:
    method: TargetKind | None = None
    is_sensitive: bool = False  # whether the layer gets one more bit

    def for_layer(self, index: int, count: int) -> "Rounding":
        """An error costs most in the first layers, which all others build on, and in the last."""
        return replace(self, is_sensitive=index < count // 12 or index == count - 1)

    def kind(self, role: Role) -> TargetKind | None:
        if role is Role.EXACT or (role is Role.VOCABULARY and self.method == "fp8"):
            return None
        if self.method == "int4" and role is Role.VOCABULARY:
            return "int6"
        if self.method == "int4" and self.is_sensitive:
            return "int5"
        return self.method

    def apply(self, pieces: Sequence[UniformWeight], role: Role, ops: Ops[Any]) -> Weight:
        """Stack the pieces of a matrix, and round it on the back end's device."""
        kind = self.kind(role)
        if kind is None:
            return stack_rows(pieces)
        plain = [piece.to(ops.device) for piece in pieces if isinstance(piece, Tensor)]
        assert len(plain) == len(pieces), "a quantized checkpoint is never rounded again"
        boosts = find_boosts(plain[-1], role) if self.method == "int4" else None
        quantized: QuantizedWeight = quantize(join_tensors(plain), kind, boosts)
        return with_flat_scales(quantized) if ops.prefers_flat_scales else quantized


def find_boosts(matrix: Tensor, role: Role) -> Tensor | None:
    """Return how much more finely than the others each input should be rounded."""
    if role not in (Role.QKV_OR_UP, Role.DOWN):
        return None
    sizes, peaks = column_sizes(matrix)
    # V and the up projection learn small weights for the residual's largest channels. A hidden unit
    # that makes a massive activation has one weight far above the rest of its column.
    boosts = 1 / sizes if role is Role.QKV_OR_UP else (peaks / sizes) ** PEAK_EXPONENT
    boosts = (boosts / boosts.median()).nan_to_num_(nan=1).clamp_(MIN_BOOST, MAX_BOOST)
    return boosts.bfloat16().float()  # so the order of a sum's terms seldom shows


def column_sizes(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the norm and the largest magnitude of each column."""
    squares = matrix.new_zeros(matrix.shape[1], dtype=torch.float32)
    peaks = torch.zeros_like(squares)
    for rows in matrix.split(ROWS_AT_ONCE):
        magnitudes = rows.float().abs()
        peaks = torch.maximum(peaks, magnitudes.amax(0))
        squares += magnitudes.square_().sum(0)
    return squares.sqrt(), peaks
