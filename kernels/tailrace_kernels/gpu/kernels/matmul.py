"""Matrix products with plain or quantized weights.

Weights are the left operand. Tensor cores want many rows on the left, and take that operand from
registers, where quantized weights are unpacked. The right operand can be as narrow as 16 tokens.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.kernels.quantized import PIECE, Tables, load_run, run_size
from tailrace_kernels.gpu.launch import wait_for_inputs


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    in_m: tl.tensor,
    weight: tl.tensor,
    tables: Tables,
    bias: tl.tensor,
    matrix: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute the block of outputs that grid axis 1 names, over some steps of BLOCK_K inputs.

    `weight` is [matrices, outputs, inputs], and BITS is 0 unless it is quantized.
    """
    RUN: tl.constexpr = run_size(BITS)
    matrix = matrix.to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(first_step, end_step):
        if BITS:
            for in_step in tl.static_range(BLOCK_K // PIECE):
                piece = step * (BLOCK_K // PIECE) + in_step
                for run in tl.static_range(PIECE // RUN):
                    w = load_run(
                        weight, tables, matrix, n, piece, outputs, inputs,
                        run, BITS, x_rows.dtype.element_ty,
                    )  # fmt: skip
                    k = piece * PIECE + run * RUN + tl.arange(0, RUN)[None, :]
                    x = tl.load(x_rows[:, None] + k, in_m[:, None] & (k < inputs), 0.0)
                    sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
        else:
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            w_rows = weight + (matrix * outputs + n) * inputs
            w = tl.load(w_rows + k, (n < outputs) & (k < inputs), 0.0)
            x = tl.load(x_rows[:, None] + k, in_m[:, None] & (k < inputs), 0.0)
            sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + matrix * outputs + n, n < outputs, 0.0).to(tl.float32)
    inside = in_m[None, :] & (n < outputs)
    tl.store(out_rows[None, :] + n, sums.to(out_rows.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens", "splits"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    tables: Tables,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (token blocks, output blocks, matrices * splits).

    A token of `x` has a head for each matrix. `out` is [tokens, matrices, splits, outputs], and
    each split sums over its own run of the inputs.
    """
    wait_for_inputs()
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    matrix = tl.program_id(2) // splits
    split = tl.program_id(2) % splits
    head = token.to(tl.int64) * (tl.num_programs(2) // splits) + matrix
    steps = tl.cdiv(inputs, BLOCK_K)
    multiply_tile(
        x + head * inputs, out + (head * splits + split) * outputs, token < tokens,
        weight, tables, bias, matrix, steps * split // splits, steps * (split + 1) // splits,
        outputs, inputs, BITS, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip


@triton.jit
def sum_splits(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up the splits that `matmul` wrote, in order. Grid: (tokens, column blocks)."""
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + (token * SPLITS + split) * outputs + n, n < outputs, 0.0)
    if bias is not None:
        sums += tl.load(bias + n, n < outputs, 0.0).to(tl.float32)
    tl.store(out + token * outputs + n, sums.to(out.dtype.element_ty), n < outputs)
