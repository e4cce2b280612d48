"""Rounds weights to small integers, with one scale for each group of inputs."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = {8: 64, 4: 32}  # by bits; csrc/quantized.h has the same
# At 4 bits a finer grid that clips the largest weight is often the better one.
INT4_REACHES = (8.0, 7.5, 8.5, 7.0, 9.0)
ROWS_AT_ONCE = 1024


class Quantized(NamedTuple):
    values: Tensor  # int8 [outputs, groups, group]; inputs are padded with zeros
    scales: Tensor  # bfloat16 [outputs, groups]

    def restore(self, inputs: int) -> Tensor:
        return (self.values * self.scales.float()[..., None]).flatten(1)[:, :inputs]


def quantize(weight: Tensor, bits: int) -> Quantized:
    pieces = [quantize_rows(rows, bits) for rows in weight.split(ROWS_AT_ONCE)]
    return Quantized(*(torch.cat(each) for each in zip(*pieces, strict=True)))


def quantize_rows(weight: Tensor, bits: int) -> Quantized:
    size, top = GROUP[bits], 2 ** (bits - 1)
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    # The scale's sign sends the largest weight to the negative end, which has one more level.
    low, high = groups.amin(-1), groups.amax(-1)
    extreme = torch.where(high > -low, high, low)

    def rounded(scales: Tensor) -> Tensor:
        return torch.round(groups / scales.where(scales != 0, 1)[..., None]).clamp_(-top, top - 1)

    if bits == 8:
        best = (extreme / (1 - top)).bfloat16()
    else:
        tried = torch.stack([(extreme / -reach).bfloat16() for reach in INT4_REACHES])
        errors = [(rounded(each) * each[..., None] - groups).square_().sum(-1) for each in tried]
        best = tried.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    return Quantized(rounded(best).to(torch.int8), best)
