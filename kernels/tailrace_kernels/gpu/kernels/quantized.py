"""Decodes quantized weights in registers.

A row is padded to whole pieces of 128 columns. A piece is decoded in runs: 2 of 64 columns at 8
bits, and otherwise 4 of 32. Each half of a piece's word w has a field for each run, lowest first.
The two fields hold the run's columns 2w and 2w + 1, so one shift and one mask unpack two codes.
Codes of 5 and 6 bits keep their low 4 bits there. `high_bits` has the rest in the same way, with 4
or 2 pieces to a word.

The other tables are [words, outputs, entries of a word], and are loaded a word at a time, because
a load of less than four bytes could not be asynchronous.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tailrace_kernels.gpu.launch import wait_for_inputs
from tailrace_kernels.quantized_weight import CODE_BOOKS, NO_INPUT

PIECE = tl.constexpr(128)
IQ4_BYTES = bytes(int(value) % 256 for value in CODE_BOOKS["iq4"])
IQ4_LOW = tl.constexpr(int.from_bytes(IQ4_BYTES[:8], "little", signed=True))
IQ4_HIGH = tl.constexpr(int.from_bytes(IQ4_BYTES[8:], "little", signed=True))
NO_COLUMN_INPUT = tl.constexpr(NO_INPUT)


class Tables(NamedTuple):
    """What decodes a matrix's codes. Apart from `high_bits`, these are a QuantizedWeight's."""

    # These are constexprs.
    kind: Any
    zero: Any
    group_size: Any
    block_size: Any
    # These are tensors, or None.
    scales: Any
    high_bits: Any = None
    zeros: Any = None
    mins: Any = None
    multipliers: Any = None  # uint8 stands for e4m3, which Ampere lacks
    min_multipliers: Any = None


@triton.constexpr_function
def run_size(bits: int) -> int:
    return 64 if bits == 8 else 32


@triton.jit
def as_halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def add_base(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return each half of each word as a float: 128 more in bfloat16, or 1024 more in float16.

    The last bit of these bases is worth 1, so an OR does the work of a slow conversion.
    """
    pairs |= 0x43004300 if DTYPE.is_bf16() else 0x64006400
    return as_halves(pairs, tl.bfloat16 if DTYPE.is_bf16() else tl.float16)


@triton.jit
def decode(fields: tl.tensor, tables: Tables, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the value less the zero of the code at the low end of each half. It is exact."""
    if tables.kind == "int8":
        values = add_base(fields & 0x007F007F, DTYPE) - add_base(fields & 0x00800080, DTYPE)
        if tables.zero != 0:
            values -= tables.zero
    elif tables.kind == "fp8":
        # With its exponent at the low end of a float16's, a narrower float is only too small.
        pairs = (fields & 0x007F007F) << 7 | (fields & 0x00800080) << 8
        values = as_halves(pairs, tl.float16) * 256
    elif tables.kind == "fp4":
        pairs = (fields & 0x00070007) << 9 | (fields & 0x00080008) << 12
        values = as_halves(pairs, tl.float16) * 16384
    elif tables.kind == "iq4":
        codes = tl.interleave(fields, fields >> 16)
        book = tl.where(codes & 8 == 0, IQ4_LOW, IQ4_HIGH)
        values = (book >> (codes & 7) * 8).to(tl.int8).to(tl.float32)
    else:
        base: tl.constexpr = 128 if DTYPE.is_bf16() else 1024
        values = add_base(fields & ((1 << BITS) - 1) * 0x10001, DTYPE) - (base + tables.zero)
    return values


@triton.jit
def load_entry(
    table: tl.tensor, place: tl.tuple, COLUMN: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Return the entry for a column of a piece, from a table whose entries cover SPAN columns."""
    matrix, n, inside, piece, pieces, outputs = place
    TYPE: tl.constexpr = table.dtype.element_ty
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    WORD_SPAN: tl.constexpr = SPAN * 32 // BITS
    if WORD_SPAN <= PIECE:
        word = (matrix * pieces + piece) * (PIECE // WORD_SPAN) + COLUMN // WORD_SPAN
        shift = COLUMN % WORD_SPAN // SPAN * BITS
    else:
        word = matrix * tl.cdiv(pieces, WORD_SPAN // PIECE) + piece // (WORD_SPAN // PIECE)
        shift = (piece * PIECE + COLUMN) % WORD_SPAN // SPAN * BITS
    words = table.to(tl.pointer_type(tl.int32), bitcast=True)
    bits = tl.load(words + word * outputs + n, inside, 0) >> shift
    if BITS == 32:
        entry = bits.to(TYPE, bitcast=True)
    elif BITS == 16:
        entry = bits.to(tl.int16).to(TYPE, bitcast=True)
    elif TYPE.is_int_signed():
        entry = bits.to(tl.int8).to(tl.float32)
    else:
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.int16)
        entry = half.to(tl.float16, bitcast=True).to(tl.float32) * 256
    return entry


@triton.jit
def load_entries(
    table: tl.tensor, place: tl.tuple, FIRST: tl.constexpr, RUN: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Return the entries for a run's columns. A run has at most two."""
    entries = load_entry(table, place, FIRST, SPAN)
    if SPAN < RUN:
        is_first = tl.arange(0, RUN)[None, :] < SPAN
        entries = tl.where(is_first, entries, load_entry(table, place, FIRST + SPAN, SPAN))
    return entries


@triton.jit
def load_run(
    weight: tl.tensor,
    tables: Tables,
    matrix: tl.tensor,
    n: tl.tensor,
    piece: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    INDEX: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Return run INDEX of a piece, dequantized, for the column of outputs `n`.

    Only the finished weight is rounded. The compiler merges the loads that runs have in common.
    """
    RUN: tl.constexpr = run_size(BITS)
    pieces = tl.cdiv(inputs, PIECE)
    inside = n < tl.where(piece < pieces, outputs, 0)
    row = matrix * outputs + n
    words = tl.arange(0, RUN // 2)[None, :]
    fields = tl.load(weight + (row * pieces + piece) * (RUN // 2) + words, inside, 0)
    fields >>= RUN // 8 * INDEX
    if tables.high_bits is not None:
        SHARING: tl.constexpr = 4 // (BITS - 4)  # the pieces that share a word
        high_piece = row * tl.cdiv(pieces, SHARING) + piece // SHARING
        high = tl.load(tables.high_bits + high_piece * (RUN // 2) + words, inside, 0)
        high >>= (piece % SHARING * 4 + INDEX) * (BITS - 4)
        fields = fields & 0x000F000F | (high & 0x00030003) << 4
    values = decode(fields, tables, BITS, DTYPE)

    place = matrix, n, inside, piece, pieces, outputs
    FIRST: tl.constexpr = INDEX * RUN
    BLOCK: tl.constexpr = tables.block_size.value
    GROUP: tl.constexpr = tables.group_size.value
    if tables.zeros is not None:
        values -= load_entries(tables.zeros, place, FIRST, RUN, BLOCK).to(values.dtype)
    scales = load_entries(tables.scales, place, FIRST, RUN, BLOCK)
    if tables.multipliers is not None:
        scales *= load_entries(tables.multipliers, place, FIRST, RUN, GROUP)
    if scales.dtype == DTYPE and tables.mins is None:
        weights = values.to(DTYPE) * scales
    else:
        weights = values.to(tl.float32) * scales.to(tl.float32)
    if tables.mins is not None:
        mins = load_entries(tables.mins, place, FIRST, RUN, BLOCK).to(tl.float32)
        if tables.min_multipliers is not None:
            mins *= load_entries(tables.min_multipliers, place, FIRST, RUN, GROUP)
        weights -= mins
    return weights.to(DTYPE)


@triton.jit(do_not_specialize=["num_rows"])
def dequantize(
    weight: tl.tensor,
    tables: Tables,
    rows: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write the `rows` of a quantized matrix, or all of them. Grid: (pieces, row blocks)."""
    wait_for_inputs()
    piece = tl.program_id(0)
    index = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]).to(tl.int64)
    n = index
    if rows is not None:
        n = tl.load(rows + index, index < num_rows, 0).to(tl.int64)
    RUN: tl.constexpr = run_size(BITS)
    for run in tl.static_range(PIECE // RUN):
        w = load_run(weight, tables, 0, n, piece, outputs, inputs, run, BITS, out.dtype.element_ty)
        k = piece * PIECE + run * RUN + tl.arange(0, RUN)[None, :]
        tl.store(out + index * inputs + k, w, (index < num_rows) & (k < inputs))


@triton.jit
def arrange_inputs(
    x: tl.tensor,
    input_order: tl.tensor,
    input_scales: tl.tensor,
    matrix_of_row: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    columns: tl.tensor,
    REPEATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give each column of a matrix its input, scaled. Grid: (rows of `out`, column blocks).

    Each row of `x` gives REPEATS rows. For a stack, `matrix_of_row` names the matrix of each.
    """
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < columns
    entry = column
    if matrix_of_row is not None:
        entry += tl.load(matrix_of_row + row) * columns
    source = tl.where(column < inputs, column, NO_COLUMN_INPUT)
    if input_order is not None:
        source = tl.load(input_order + entry, inside, NO_COLUMN_INPUT)
    values = tl.load(x + row // REPEATS * inputs + source, source != NO_COLUMN_INPUT, 0.0)
    if input_scales is not None:
        values *= tl.load(input_scales + entry, inside, 0.0)
    tl.store(out + row * columns + column, values.to(out.dtype.element_ty), inside)
