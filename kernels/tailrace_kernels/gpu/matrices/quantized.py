"""Launches what only quantized matrices need."""

from typing import Any

import torch
from torch import Tensor

from tailrace_kernels.gpu.kernels import quantized
from tailrace_kernels.gpu.launch import COLUMNS_PER_PROGRAM, cdiv, launch
from tailrace_kernels.gpu.matrices.packing import Part

ROWS_PER_PROGRAM = 64


def part_arguments(part: Part) -> dict[str, Any]:
    return {
        "weight": part.weight,
        "tables": part.tables,
        "outputs": part.outputs,
        "inputs": part.columns,
        "BITS": part.bits,
    }


def dequantize(part: Part, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """Return the columns as they are stored, for inputs that `arrange_inputs` has prepared."""
    num_rows = part.outputs if rows is None else len(rows)
    out = part.weight.new_empty(num_rows, part.columns, dtype=dtype)
    launch(
        quantized.dequantize,
        (cdiv(part.columns, quantized.PIECE.value), cdiv(num_rows, ROWS_PER_PROGRAM)),
        rows=rows,
        out=out,
        num_rows=num_rows,
        BLOCK_N=ROWS_PER_PROGRAM,
        **part_arguments(part),
    )
    return out


def embed(ids: Tensor, part: Part, width: int, dtype: torch.dtype) -> Tensor:
    if not part.arranges_inputs:
        return dequantize(part, dtype, ids)
    columns = dequantize(part, torch.float32, ids)
    if part.input_scales is not None:
        columns *= part.input_scales
    if part.input_order is not None:
        # A column of no input goes to a spare place at the end.
        places = part.input_order.long() % (width + 1)
        columns = columns.new_empty(len(ids), width + 1).index_copy_(1, places, columns)
    return columns[:, :width].to(dtype).contiguous()


def arrange_inputs(x: Tensor, part: Part, expert_of_slot: Tensor | None = None) -> Tensor:
    """Order and scale `x` for the part's columns. For experts, that gives each slot a row."""
    if not part.arranges_inputs:
        return x
    num_rows = len(x if expert_of_slot is None else expert_of_slot)
    out = x.new_empty(num_rows, part.columns)
    launch(
        quantized.arrange_inputs,
        (num_rows, cdiv(part.columns, COLUMNS_PER_PROGRAM)),
        x=x,
        input_order=part.input_order,
        input_scales=part.input_scales,
        matrix_of_row=expert_of_slot,
        out=out,
        inputs=x.shape[1],
        columns=part.columns,
        REPEATS=num_rows // len(x),
        BLOCK=COLUMNS_PER_PROGRAM,
    )
    return out
