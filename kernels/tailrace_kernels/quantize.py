"""Rounds a plain matrix to a QuantizedWeight."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from tailrace_kernels.quantized_weight import (
    BLOCK_SIZES,
    CODE_BITS,
    QuantizedWeight,
    join_rows,
    pad_columns,
)

TargetKind = Literal["int4", "int5", "int6", "int8", "fp8"]

GROUP_SIZES = {"int4": 32, "int5": 32, "int6": 16, "int8": 64, "fp8": 32}
BLOCK_SIZE = max(BLOCK_SIZES)
BITS_PER_WEIGHT = {"int4": 4.3125, "int5": 5.3125, "int6": 6.5625, "int8": 8.25, "fp8": 8.125}
MAX_MULTIPLIER = 127
# Each group tries to put its largest weight this far beyond the lowest code. That clips the
# weight, but the finer steps often give a smaller total error.
OVERSHOOTS = (0.0, 0.6)
# A CPU is fastest on as many weights as stay in its cache.
WEIGHTS_AT_ONCE = {"cpu": 1 << 18}
DEFAULT_WEIGHTS_AT_ONCE = 1 << 25


def quantize(weight: Tensor, kind: TargetKind, boosts: Tensor | None = None) -> QuantizedWeight:
    """Below 8 bits, `boosts` may give each input a factor by which it is rounded more finely.

    That makes the other inputs of its group coarser, so it pays only for a few important inputs.
    """
    at_once = WEIGHTS_AT_ONCE.get(weight.device.type, DEFAULT_WEIGHTS_AT_ONCE)
    pieces = []
    for rows in weight.split(max(1, at_once // weight.shape[1])):
        if kind == "fp8":
            pieces.append(round_to_fp8(rows))
        elif kind == "int8":
            pieces.append(round_to_int8(rows))
        else:
            pieces.append(round_to_few_bits(rows, kind, boosts))
    quantized = join_rows(pieces)
    assert isinstance(quantized, QuantizedWeight)
    return quantized


def round_to_fp8(weight: Tensor) -> QuantizedWeight:
    """Each output has one scale."""
    padded = pad_columns(weight.float(), GROUP_SIZES["fp8"])
    scales = padded.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return QuantizedWeight(
        kind="fp8",
        inputs=weight.shape[1],
        dtype=weight.dtype,
        codes=(padded / nonzero(scales)).to(torch.float8_e4m3fn).view(torch.uint8),
        block_size=BLOCK_SIZE,
        scales=scales.repeat(1, -(-padded.shape[1] // BLOCK_SIZE)),
    )


def round_to_int8(weight: Tensor) -> QuantizedWeight:
    groups = split_columns(weight.float(), GROUP_SIZES["int8"])
    scales = (signed_extremes(groups) / -127).bfloat16()
    values = (groups / nonzero(scales)).round_().clamp_(-128, 127)
    return QuantizedWeight(
        kind="int8",
        inputs=weight.shape[1],
        dtype=weight.dtype,
        codes=values.to(torch.int8).flatten(1).view(torch.uint8),
        block_size=GROUP_SIZES["int8"],
        scales=scales[..., 0],
    )


def round_to_few_bits(weight: Tensor, kind: TargetKind, boosts: Tensor | None) -> QuantizedWeight:
    """A group's scale is an 8-bit multiple of its block's, which is a power of two."""
    group_size = GROUP_SIZES[kind]
    limit = 1 << (CODE_BITS[kind] - 1)  # values run from -limit to limit - 1
    groups = split_columns(weight.float() if boosts is None else weight * boosts, group_size)
    importance = None if boosts is None else split_columns(boosts[None], group_size)
    wanted = best_scales(groups, limit, importance)[..., 0]

    blocks = split_columns(wanted, BLOCK_SIZE // group_size)
    largest = blocks.abs().amax(-1, keepdim=True).clamp_(min=2**-100)
    block_scales = (largest / MAX_MULTIPLIER).log2_().ceil_().exp2_().bfloat16()
    multipliers = (blocks / block_scales).round_().clamp_(-MAX_MULTIPLIER, MAX_MULTIPLIER)
    # A group that is tiny beside its block's largest still needs a scale, or it would vanish.
    multipliers = multipliers.where(multipliers != 0, 1)
    scales = (multipliers * block_scales).flatten(1)[:, : wanted.shape[1], None]

    codes = (groups / scales).round_().clamp_(-limit, limit - 1).add_(limit)
    return QuantizedWeight(
        kind=kind,
        inputs=weight.shape[1],
        dtype=weight.dtype,
        codes=codes.to(torch.uint8).flatten(1),
        block_size=BLOCK_SIZE,
        group_size=group_size,
        scales=block_scales[..., 0],
        zero=limit,
        multipliers=multipliers.flatten(1)[:, : wanted.shape[1]].to(torch.int8),
        input_scales=None if boosts is None else pad_columns(1 / boosts[None], group_size)[0],
    )


def best_scales(groups: Tensor, limit: int, importance: Tensor | None) -> Tensor:
    """Fit a scale to each candidate's values by least squares, and keep the best for each group."""
    # The largest weight becomes negative, where there is one more level.
    relative = groups / -nonzero(signed_extremes(groups))
    best = best_gain = torch.zeros_like(groups[..., :1])
    for overshoot in OVERSHOOTS:
        values = (relative * (limit + overshoot)).round_().clamp_(-limit, limit - 1)
        weighted = values if importance is None else values * importance
        match = (weighted * groups).sum(-1, keepdim=True)
        scales = match / nonzero((weighted * values).sum(-1, keepdim=True))
        gain = match * scales  # by which the squared error falls
        best = torch.where(gain > best_gain, scales, best)
        best_gain = torch.maximum(gain, best_gain)
    return best


def with_flat_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """Give each group of `quantize`'s result a scale of its own, which a 16-bit float can hold."""
    if weight.multipliers is None:
        scales = weight.scales if weight.kind == "fp8" else weight.scales.to(weight.dtype)
        return replace(weight, scales=scales)
    scales = weight.per_group(weight.scales, weight.multipliers)[..., 0].to(weight.dtype)
    return replace(weight, scales=scales, multipliers=None, block_size=weight.group_size)


def signed_extremes(groups: Tensor) -> Tensor:
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    return torch.where(high > -low, high, low)


def split_columns(matrix: Tensor, size: int) -> Tensor:
    return torch.unflatten(pad_columns(matrix, size), 1, (-1, size))


def nonzero(divisors: Tensor) -> Tensor:
    return divisors.where(divisors != 0, 1)
