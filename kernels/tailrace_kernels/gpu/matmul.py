"""A matrix product with plain or quantized weights, which can be batch-invariant."""

import triton
import triton.language as tl


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    in_m: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    matrix: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute the block of outputs that grid axis 1 names. It sums over all the inputs, in order.

    `weight` is [matrices, outputs, inputs], and BITS is 0 unless it is quantized. If it is, BLOCK_K
    must be the group size, and `scales` is [matrices, groups, outputs]. A byte of 4-bit weights
    holds two adjacent inputs, with the first in its low half.
    """
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_n = n < outputs
    w_rows = (matrix.to(tl.int64) * outputs + n)[:, None]
    steps = tl.cdiv(inputs, BLOCK_K)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(steps):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        a = tl.load(x_rows[:, None] + k, in_m[:, None] & (k < inputs), 0.0)
        if BITS:
            BYTES: tl.constexpr = BLOCK_K * BITS // 8
            offsets = (w_rows * steps + step) * BYTES + tl.arange(0, BYTES)[None, :]
            values = tl.load(weight + offsets, in_n[:, None], 0)
            if BITS == 4:
                values = tl.interleave(values << 4 >> 4, values >> 4)
            scale = tl.load(scales + (matrix * steps + step) * outputs + n, in_n, 0.0)
            w = (values.to(tl.float32) * scale.to(tl.float32)[:, None]).to(a.dtype)
        else:
            w = tl.load(weight + w_rows * inputs + k, in_n[:, None] & (k < inputs), 0.0)
        sums = tl.dot(a, tl.trans(w), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + matrix * outputs + n, in_n, 0.0).to(tl.float32)[None, :]
    target = out_rows[:, None] + n[None, :]
    tl.store(target, sums.to(out_rows.dtype.element_ty), in_m[:, None] & in_n[None, :])


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (token blocks, output blocks, matrices). A token of `x` has a head for each matrix."""
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    matrix = tl.program_id(2)
    head = token.to(tl.int64) * tl.num_programs(2) + matrix
    multiply_tile(
        x + head * inputs, out + head * outputs, token < tokens,
        weight, scales, bias, matrix, outputs, inputs, BITS, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
