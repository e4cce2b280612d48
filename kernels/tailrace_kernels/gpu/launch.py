"""What every launch of a kernel shares."""

from typing import Any

from torch import Tensor

COLUMNS_PER_PROGRAM = 1024  # in the kernels that work on a token's row
MIN_TENSOR_CORE_SIDE = 16


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    # Whether a * b + c is one instruction changes bits and speed, and Triton's default varies.
    kernel[grid](**arguments, enable_fp_fusion=True)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def block_for(size: int) -> int:
    """Return the side of a tile that covers `size`, and that tensor cores can take."""
    return max(MIN_TENSOR_CORE_SIDE, next_power_of_2(size))


def row_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)
