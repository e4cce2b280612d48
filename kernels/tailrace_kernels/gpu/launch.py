"""What every launch of a kernel shares."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

COLUMNS_PER_PROGRAM = 1024  # in the kernels that work on a token's row
MIN_TENSOR_CORE_SIDE = 16


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    # Whether a * b + c is one instruction changes bits and speed, and Triton's default varies.
    kernel[grid](**arguments, enable_fp_fusion=True, launch_pdl=starts_early())


@triton.constexpr_function
def starts_early() -> bool:
    """From Hopper on, a kernel can start while the one before it runs, which hides its launch."""
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9)


@triton.jit
def wait_for_inputs() -> None:
    """Every program calls this first, even one with no work, or a later kernel could pass it."""
    if starts_early():
        gdc_wait()
        gdc_launch_dependents()


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def block_for(size: int) -> int:
    """Return the side of a tile that covers `size`, and that tensor cores can take."""
    return max(MIN_TENSOR_CORE_SIDE, next_power_of_2(size))


def row_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)
