"""Decodes GGUF's quantized types. Each decoder takes uint8 [outputs, blocks, bytes]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.loading.quantized.tensors import powers_of_two
from tailrace_kernels.quantized_weight import QuantizedWeight

Fields = dict[str, Any]  # of a QuantizedWeight, with each tensor still divided into blocks


def decode_blocks(type_name: str, blocks: Tensor) -> QuantizedWeight:
    decoded = DECODERS[type_name](blocks)
    block_size = decoded["codes"].shape[-1]
    flat: Fields = {
        name: value.flatten(1) if isinstance(value, Tensor) else value
        for name, value in decoded.items()
    }
    inputs = flat["codes"].shape[1]
    return QuantizedWeight(inputs=inputs, dtype=torch.float32, block_size=block_size, **flat)


def fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold as many fields in their low bits, the next ones above, and so on."""
    runs = data.unflatten(-1, (-1, run))
    layers = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(layers, dim=-2).flatten(-3)


def half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def signed(data: Tensor) -> Tensor:
    return data.view(torch.int8)


def q4_0(blocks: Tensor) -> Fields:
    scale, low = blocks.split([2, 16], -1)
    return {"kind": "int4", "codes": fields(low, 4, 16), "scales": half(scale), "zero": 8}


def q4_1(blocks: Tensor) -> Fields:
    scale, offset, low = blocks.split([2, 2, 16], -1)
    return {
        "kind": "int4",
        "codes": fields(low, 4, 16),
        "scales": half(scale),
        "mins": -half(offset),
    }


def q5_0(blocks: Tensor) -> Fields:
    scale, high, low = blocks.split([2, 4, 16], -1)
    codes = fields(low, 4, 16) | fields(high, 1, 1) << 4
    return {"kind": "int5", "codes": codes, "scales": half(scale), "zero": 16}


def q5_1(blocks: Tensor) -> Fields:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    codes = fields(low, 4, 16) | fields(high, 1, 1) << 4
    return {"kind": "int5", "codes": codes, "scales": half(scale), "mins": -half(offset)}


def q8_0(blocks: Tensor) -> Fields:
    scale, codes = blocks.split([2, 32], -1)
    return {"kind": "int8", "codes": codes, "scales": half(scale)}


def q2_k(blocks: Tensor) -> Fields:
    multipliers, low, scale, minimum = blocks.split([16, 64, 2, 2], -1)
    return {
        "kind": "int4",
        "group_size": 16,
        "codes": fields(low, 2, 32),
        "scales": half(scale),
        "mins": half(minimum),
        "multipliers": signed(multipliers & 15),
        "min_multipliers": signed(multipliers >> 4),
    }


def q3_k(blocks: Tensor) -> Fields:
    high, low, low_multipliers, high_multipliers, scale = blocks.split([32, 64, 8, 4, 2], -1)
    multipliers = fields(low_multipliers, 4, 8) | fields(high_multipliers, 2, 4) << 4
    return {
        "kind": "int4",
        "group_size": 16,
        "codes": fields(low, 2, 32) | fields(high, 1, 32) << 2,
        "scales": half(scale),
        "zero": 4,
        "multipliers": signed(multipliers) - 32,
    }


def k_scales(header: Tensor) -> Fields:
    """There are eight pairs of 6-bit multipliers. The last four keep their top bits elsewhere."""
    scale, minimum, first, first_mins, nibbles = header.split([2, 2, 4, 4, 4], -1)
    last = nibbles & 15 | first >> 6 << 4
    last_mins = nibbles >> 4 | first_mins >> 6 << 4
    return {
        "scales": half(scale),
        "mins": half(minimum),
        "multipliers": signed(torch.cat([first & 63, last], dim=-1)),
        "min_multipliers": signed(torch.cat([first_mins & 63, last_mins], dim=-1)),
    }


def q4_k(blocks: Tensor) -> Fields:
    header, low = blocks.split([16, 128], -1)
    return {"kind": "int4", "codes": fields(low, 4, 32), **k_scales(header)}


def q5_k(blocks: Tensor) -> Fields:
    header, high, low = blocks.split([16, 32, 128], -1)
    return {
        "kind": "int5",
        "codes": fields(low, 4, 32) | fields(high, 1, 32) << 4,
        **k_scales(header),
    }


def q6_k(blocks: Tensor) -> Fields:
    low, high, multipliers, scale = blocks.split([128, 64, 16, 2], -1)
    return {
        "kind": "int6",
        "group_size": 16,
        "codes": fields(low, 4, 64) | fields(high, 2, 32) << 4,
        "scales": half(scale),
        "zero": 32,
        "multipliers": signed(multipliers),
    }


def iq4_nl(blocks: Tensor) -> Fields:
    scale, codes = blocks.split([2, 16], -1)
    return {"kind": "iq4", "codes": fields(codes, 4, 16), "scales": half(scale)}


def iq4_xs(blocks: Tensor) -> Fields:
    scale, high_multipliers, low_multipliers, codes = blocks.split([2, 2, 4, 128], -1)
    multipliers = fields(low_multipliers, 4, 1) | fields(high_multipliers, 2, 1) << 4
    return {
        "kind": "iq4",
        "codes": fields(codes, 4, 16),
        "scales": half(scale),
        "multipliers": signed(multipliers) - 32,
    }


def mxfp4(blocks: Tensor) -> Fields:
    exponent, codes = blocks.split([1, 16], -1)
    return {"kind": "fp4", "codes": fields(codes, 4, 16), "scales": powers_of_two(exponent)}


DECODERS: dict[str, Callable[[Tensor], Fields]] = {
    decoder.__name__.upper(): decoder
    for decoder in (
        q4_0,
        q4_1,
        q5_0,
        q5_1,
        q8_0,
        q2_k,
        q3_k,
        q4_k,
        q5_k,
        q6_k,
        iq4_nl,
        iq4_xs,
        mxfp4,
    )
}
