"""Rounds weights to small integers, with one scale for each group of inputs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = {8: 64, 4: 32}  # the inputs that share a scale, by bits; csrc/quantized.h must agree
# At 4 bits, each group tries these values for its largest weight divided by its scale. A value
# above 8 clips that weight, but the finer steps often give a smaller total error.
INT4_DIVISORS = (8.0, 7.5, 8.5, 7.0, 9.0)
ROWS_AT_ONCE = 1024


class Quantized(NamedTuple):
    values: Tensor  # int8 [outputs, groups, group]; inputs are padded with zeros
    scales: Tensor  # bfloat16 [outputs, groups]

    def restore(self, inputs: int) -> Tensor:
        return (self.values * self.scales.float()[..., None]).flatten(1)[:, :inputs]


def quantize(weight: Tensor, bits: int) -> Quantized:
    pieces = [quantize_rows(rows, bits) for rows in weight.split(ROWS_AT_ONCE)]
    values = torch.cat([piece.values for piece in pieces])
    scales = torch.cat([piece.scales for piece in pieces])
    return Quantized(values, scales)


def quantize_rows(weight: Tensor, bits: int) -> Quantized:
    size = GROUP[bits]
    limit = 1 << (bits - 1)  # values run from -limit to limit - 1
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    # The scale's sign is chosen to make the largest weight negative, where there is one more level.
    low = groups.amin(-1)
    high = groups.amax(-1)
    extreme = torch.where(high > -low, high, low)

    def rounded(scales: Tensor) -> Tensor:
        nonzero_scales = scales.where(scales != 0, 1)
        return torch.round(groups / nonzero_scales[..., None]).clamp_(-limit, limit - 1)

    def squared_error(scales: Tensor) -> Tensor:
        errors: Tensor = rounded(scales) * scales[..., None] - groups
        return errors.square_().sum(-1)

    if bits == 8:
        best = (extreme / (1 - limit)).bfloat16()
    else:
        tried = torch.stack([(extreme / -divisor).bfloat16() for divisor in INT4_DIVISORS])
        errors = torch.stack([squared_error(scales) for scales in tried])
        best = tried.gather(0, errors.min(0, keepdim=True).indices)[0]
    return Quantized(rounded(best).to(torch.int8), best)
