"""Matrix products with plain or quantized weights.

Weights are the left operand. Tensor cores want many rows on the left, and take that operand from
registers, where quantized weights are unpacked. The right operand can be as narrow as 16 tokens.

A quantized row is padded to whole pieces of 128 inputs, which are 2 groups at 8 bits and 4 groups
at 4 bits. Each half of a piece's word w has a field for each of its groups, lowest first. The two
fields hold the group's inputs 2w and 2w + 1, so one shift and one mask unpack two weights. A field
of 8 bits is signed, and one of 4 bits holds its value plus 8.

Scales are int32 [pairs of groups, outputs], with two bfloat16 values in each. A load of less than
four bytes could not be asynchronous.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.launch import wait_for_inputs

PIECE = tl.constexpr(128)


@triton.jit
def add_base(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return each half of each word as a float: 128 more in bfloat16, or 1024 more in float16.

    The last bit of these bases is worth 1, so an OR does the work of a slow conversion.
    """
    pairs |= 0x43004300 if DTYPE.is_bf16() else 0x64006400
    halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(tl.bfloat16 if DTYPE.is_bf16() else tl.float16, bitcast=True)


@triton.jit
def load_group(
    weight: tl.tensor,
    scales: tl.tensor,
    matrix: tl.tensor,
    n: tl.tensor,
    piece: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    INDEX: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return group INDEX of a piece, dequantized, for the column of outputs `n`.

    The compiler merges the loads that a piece's groups have in common.
    """
    pieces = tl.cdiv(inputs, PIECE)
    inside = n < tl.where(piece < pieces, outputs, 0)
    row_piece = (matrix * outputs + n) * pieces + piece
    columns = tl.arange(0, GROUP // 2)[None, :]
    fields = tl.load(weight + row_piece * (GROUP // 2) + columns, inside, 0) >> BITS * INDEX
    if BITS == 8:
        values = add_base(fields & 0x007F007F, DTYPE) - add_base(fields & 0x00800080, DTYPE)
    else:
        values = add_base(fields & 0x000F000F, DTYPE) - ((128 if DTYPE.is_bf16() else 1024) + 8)
    pair = (matrix * pieces + piece) * (PIECE // GROUP // 2) + INDEX // 2
    scale_bits = tl.load(scales + pair * outputs + n, inside, 0) >> 16 * (INDEX % 2)
    return values.to(DTYPE) * scale_bits.to(tl.int16).to(tl.bfloat16, bitcast=True).to(DTYPE)


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    in_m: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    matrix: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute the block of outputs that grid axis 1 names, over some steps of BLOCK_K inputs.

    `weight` is [matrices, outputs, inputs], and BITS is 0 unless it is quantized.
    """
    matrix = matrix.to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(first_step, end_step):
        if BITS:
            for in_step in tl.static_range(BLOCK_K // PIECE):
                piece = step * (BLOCK_K // PIECE) + in_step
                for group in tl.static_range(PIECE // GROUP):
                    w = load_group(
                        weight, scales, matrix, n, piece, outputs, inputs,
                        group, BITS, GROUP, x_rows.dtype.element_ty,
                    )  # fmt: skip
                    k = piece * PIECE + group * GROUP + tl.arange(0, GROUP)[None, :]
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
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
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
        weight, scales, bias, matrix, steps * split // splits, steps * (split + 1) // splits,
        outputs, inputs, BITS, GROUP, BLOCK_M, BLOCK_N, BLOCK_K,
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


@triton.jit
def dequantize(
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a quantized matrix as a plain one. Grid: (pieces, output blocks)."""
    wait_for_inputs()
    piece = tl.program_id(0)
    n = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64)
    for group in tl.static_range(PIECE // GROUP):
        w = load_group(
            weight, scales, 0, n, piece, outputs, inputs, group, BITS, GROUP, out.dtype.element_ty
        )
        k = piece * PIECE + group * GROUP + tl.arange(0, GROUP)[None, :]
        tl.store(out + n * inputs + k, w, (n < outputs) & (k < inputs))
