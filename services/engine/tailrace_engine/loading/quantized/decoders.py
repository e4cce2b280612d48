"""A decoder for each layout. Each gives a QuantizedWeight with exactly the stored numbers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tailrace_engine.loading.quantized.tensors import (
    FLOATS,
    StoredMatrix,
    powers_of_two,
    unpack_bits,
)
from tailrace_kernels.quantized_weight import BLOCK_SIZES, QuantizedWeight

E4M3 = torch.float8_e4m3fn
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
WORDS = [torch.int32]
BYTES = [torch.uint8]
AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
MX_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16
# A matrix is quantized if it has one of these tensors.
MARKERS = ("qweight", "_packed", "_blocks", "_scale", "_scale_inv")


def decode_gptq(matrix: StoredMatrix, *, zero_offset: int) -> QuantizedWeight:
    """Codes are packed along the inputs, and zeros along the outputs."""
    words = matrix.read("qweight", WORDS, None, matrix.outputs)
    bits = matrix.count_bits("qweight", words, len(words), matrix.inputs)
    scales = matrix.read("scales", FLOATS, None, matrix.outputs)
    zeros = matrix.read("qzeros", WORDS, len(scales), -(-matrix.outputs * bits // 32))
    if 32 % bits == 0:
        # GPTQModel subtracts from whole words, so a zero of 0 borrows from its neighbour.
        ones = sum(zero_offset << shift for shift in range(0, 32, bits))
        zeros = unpack_bits(zeros + ones, bits, matrix.outputs)
    else:
        zeros = unpack_bits(zeros, bits, matrix.outputs) + zero_offset & (1 << bits) - 1
    codes = unpack_bits(words.T, bits, matrix.inputs)
    groups = group_of_input(matrix, "g_idx", "scales", scales.T)
    return matrix.integers(bits, codes, scales.T, zeros.T, groups)


def decode_awq(matrix: StoredMatrix) -> QuantizedWeight:
    """Codes and zeros are both packed along the outputs, in a shuffled order."""

    def unpack(key: str, rows: int) -> Tensor:
        nibbles = unpack_bits(matrix.read(key, WORDS, rows, matrix.outputs // 8), 4, matrix.outputs)
        return torch.unflatten(nibbles, 1, (-1, 8))[..., AWQ_NIBBLE_OF_OUTPUT].flatten(1).T

    scales = matrix.read("scales", FLOATS, None, matrix.outputs)
    zeros = unpack("qzeros", len(scales)) if matrix.has("qzeros") else None
    groups = group_of_input(matrix, "g_idx", "scales", scales.T)
    return matrix.integers(4, unpack("qweight", matrix.inputs), scales.T, zeros, groups)


def decode_mxfp4(matrix: StoredMatrix) -> QuantizedWeight:
    """This is gpt-oss's layout."""
    shape = matrix.outputs, matrix.inputs // MX_GROUP_SIZE
    blocks = matrix.read("_blocks", BYTES, *shape, MX_GROUP_SIZE // 2)
    codes = unpack_bits(blocks.flatten(1), 4, matrix.inputs)
    scales = powers_of_two(matrix.read("_scales", E8M0, *shape))
    return matrix.grouped("fp4", codes, scales, torch.arange(matrix.inputs) // MX_GROUP_SIZE)


def decode_scaled(matrix: StoredMatrix) -> QuantizedWeight:
    """These are the layouts of compressed-tensors, ModelOpt and FP8, told apart by their types."""
    key = "_packed" if matrix.has("_packed") else ""
    stored = matrix.read(key, [torch.int32, torch.int8, torch.uint8, E4M3], matrix.outputs, None)
    if matrix.has("_shape"):
        shape = matrix.read("_shape", [torch.int32, torch.int64]).tolist()
        if shape != [matrix.outputs, matrix.inputs]:
            raise matrix.wrong_shape("_shape", shape)
    if stored.dtype == torch.int32:
        bits = matrix.count_bits(key, stored, stored.shape[1], matrix.inputs)
    else:
        bits = 4 if stored.dtype == torch.uint8 else 8
        if stored.shape[1] * 8 != matrix.inputs * bits:
            raise matrix.wrong_shape(key, stored.shape)
    codes = unpack_bits(stored, bits, matrix.inputs)
    if matrix.has("_global_scale") or matrix.has("_scale_2"):
        if stored.dtype != torch.uint8:
            raise matrix.error(key, "has a global scale, which only NVFP4 may have")
        return decode_nvfp4(matrix, codes)

    scale_key = "_scale_inv" if matrix.has("_scale_inv") else "_scale"
    scales = matrix.read(scale_key, [*FLOATS, *E8M0])
    scales = per_row(matrix, scale_key, powers_of_two(scales) if scales.dtype in E8M0 else scales)
    groups = group_of_input(matrix, "_g_idx", scale_key, scales)
    if stored.dtype in (E4M3, torch.uint8):
        return matrix.grouped("fp8" if bits == 8 else "fp4", codes, scales, groups)
    if stored.dtype == torch.int8:
        codes = codes ^ 128
    return matrix.integers(bits, codes, scales, read_zero_points(matrix, bits, scales), groups)


def decode_nvfp4(matrix: StoredMatrix, codes: Tensor) -> QuantizedWeight:
    if matrix.has("_scale_2"):
        scale = matrix.read("_scale_2", FLOATS).float()
    else:
        scale = 1 / matrix.read("_global_scale", FLOATS).float()
    if scale.numel() != 1:
        raise matrix.wrong_shape(
            "_scale_2" if matrix.has("_scale_2") else "_global_scale", scale.shape
        )
    multipliers = matrix.read("_scale", [E4M3], matrix.outputs, matrix.inputs // NVFP4_GROUP_SIZE)
    block_size = max(BLOCK_SIZES)
    return QuantizedWeight(
        kind="fp4",
        inputs=matrix.inputs,
        dtype=torch.float32,
        codes=codes,
        block_size=block_size,
        group_size=NVFP4_GROUP_SIZE,
        scales=scale.view(1, 1).repeat(matrix.outputs, -(-matrix.inputs // block_size)),
        multipliers=multipliers,
    )


def read_zero_points(matrix: StoredMatrix, bits: int, scales: Tensor) -> Tensor | None:
    """Return them unsigned, in the shape of the scales. They may be packed along the outputs."""
    if not matrix.has("_zero_point"):
        return None
    stored = matrix.read("_zero_point", [torch.int32, torch.int8])
    if stored.dtype == torch.int8:
        zeros = per_row(matrix, "_zero_point", stored.int() + (1 << (bits - 1)))
    else:
        stored = matrix.read("_zero_point", WORDS, -(-matrix.outputs * bits // 32), None)
        zeros = unpack_bits(stored.T, bits, matrix.outputs).T
    if zeros.shape != scales.shape:
        raise matrix.wrong_shape("_zero_point", stored.shape)
    return zeros


def per_row(matrix: StoredMatrix, key: str, table: Tensor) -> Tensor:
    """Give each output its own row of a table that is by tensor, by channel or by block."""
    if table.ndim > 2:
        raise matrix.wrong_shape(key, table.shape)
    rows = table if table.ndim == 2 else table.reshape(-1, 1)
    span = matrix.span(key, table, len(rows), matrix.outputs)
    return rows[torch.arange(matrix.outputs) // span]


def group_of_input(matrix: StoredMatrix, key: str, scale_key: str, scales: Tensor) -> Tensor:
    """Groups are runs of inputs, unless the inputs were quantized in order of their importance."""
    num_groups = scales.shape[1]
    if matrix.has(key):
        groups = matrix.read(key, [torch.int32, torch.int64], matrix.inputs).long()
        if groups.min() >= 0 and groups.max() < num_groups:
            return groups
        if (groups != -1).any():  # which is how compressed-tensors leaves it unset
            raise matrix.error(key, f"names a group that is not one of its {num_groups}")
    return torch.arange(matrix.inputs) // matrix.span(scale_key, scales, num_groups, matrix.inputs)


DECODERS: dict[str, Callable[[StoredMatrix], QuantizedWeight]] = {
    "gptq": partial(decode_gptq, zero_offset=1),  # version 1 stores each zero less one
    "gptq_v2": partial(decode_gptq, zero_offset=0),
    "awq": decode_awq,
    "mxfp4": decode_mxfp4,
    "scaled": decode_scaled,
}
