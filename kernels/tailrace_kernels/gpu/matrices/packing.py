"""The GPU's forms of a matrix and of its LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.kernels.quantized import PIECE, Tables
from tailrace_kernels.gpu.launch import MIN_TENSOR_CORE_SIDE
from tailrace_kernels.lora import merge_updates
from tailrace_kernels.ops import BackendError
from tailrace_kernels.params import Activation, LoraUpdate
from tailrace_kernels.quantized_weight import (
    BLOCK_FIELDS,
    GROUP_FIELDS,
    MixedWeight,
    QuantizedWeight,
    UniformWeight,
    Weight,
    pad_columns,
)

WORD_BYTES = 4


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters of one matrix, in the layout that kernels/lora.py describes."""

    a: Tensor
    b: Tensor
    table: Tensor
    max_rank: int


@dataclass(frozen=True)
class Part:
    """A matrix's rows of one format. In a stack, each tensor has one more dim, in front.

    kernels/quantized.py describes the layout of a quantized one.
    """

    weight: Tensor
    bias: Tensor | None
    columns: int  # the inputs that the product sees, once they are in order
    bits: int = 0  # 0 unless it is quantized
    tables: Tables | None = None
    input_order: Tensor | None = None
    input_scales: Tensor | None = None
    format: object = None  # the QuantizedWeight's

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def arranges_inputs(self) -> bool:
        return self.input_order is not None or self.input_scales is not None


@dataclass(frozen=True)
class Matrix:
    parts: Sequence[Part]  # there is one, unless its rows have several formats
    activation: Activation
    inputs: int
    dtype: torch.dtype  # of the model
    adapters: Adapters | None = None

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)


def pack(
    weight: Weight,
    bias: Tensor | None,
    activation: Activation,
    device: torch.device,
) -> Matrix:
    runs = weight.parts if isinstance(weight, MixedWeight) else [weight]
    parts = []
    first = 0
    for rows in runs:
        own_bias = None
        if bias is not None:
            own_bias = bias[first : first + len(rows)].to(device, weight.dtype, copy=True)
        parts.append(pack_part(rows.to(device), own_bias))
        first += len(rows)
    return Matrix(parts, activation, inputs=weight.shape[1], dtype=weight.dtype)


def pack_part(weight: UniformWeight, bias: Tensor | None) -> Part:
    if isinstance(weight, Tensor):
        return Part(weight.contiguous(), bias, columns=weight.shape[1])
    codes = pad_columns(weight.codes, PIECE.value)
    part = Part(
        weight=pack_words(codes, 8) if weight.bits == 8 else pack_words(codes & 15, 4),
        bias=bias,
        columns=weight.inputs,
        bits=weight.bits,
        tables=pack_tables(weight, codes),
        input_order=weight.input_order,
        input_scales=weight.input_scales,
        format=weight.format,
    )
    return replace(part, columns=weight.codes.shape[1]) if part.arranges_inputs else part


def pack_tables(weight: QuantizedWeight, padded_codes: Tensor) -> Tables:
    tensors = {}
    for names, span in (BLOCK_FIELDS, weight.block_size), (GROUP_FIELDS, weight.group_size):
        for name, stored in weight.tensors(names).items():
            table = stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn else stored
            per_word = WORD_BYTES // table.itemsize
            table = pad_columns(table, max(per_word, PIECE.value // span))
            tensors[name] = table.unflatten(1, (-1, per_word)).transpose(0, 1).contiguous()
    if weight.bits in (5, 6):
        tensors["high_bits"] = pack_words(padded_codes >> 4, weight.bits - 4)
    return Tables(
        kind=tl.constexpr(weight.kind),
        zero=tl.constexpr(int(weight.zero)),
        group_size=tl.constexpr(weight.group_size),
        block_size=tl.constexpr(weight.block_size),
        **tensors,
    )


def pack_words(fields: Tensor, bits: int) -> Tensor:
    """Turn uint8 [outputs, columns], of which `bits` bits count, into int32 [outputs, words]."""
    run_size = 64 if bits == 8 else 32
    runs = pad_columns(fields, run_size * 16 // bits).unflatten(1, (-1, run_size))
    while bits < 8:
        runs = runs[:, 0::2] | runs[:, 1::2] << bits
        bits *= 2
    # Two bytes make the half of a word that belongs to one column.
    return torch.stack([runs[:, 0::2], runs[:, 1::2]], dim=-1).flatten(1).view(torch.int32)


def pack_lora(matrix: Matrix, updates: Sequence[LoraUpdate]) -> Matrix:
    a_rows = []
    b_rows = []
    table = []
    start = 0
    for update in merge_updates(updates, matrix.outputs, matrix.inputs):
        # Zeros round each rank up, so that the kernels' loads are whole and aligned.
        padding = (0, 0, 0, -len(update.a) % MIN_TENSOR_CORE_SIDE)
        a_rows.append(functional.pad(update.a, padding))
        b_rows.append(functional.pad(update.b.T, padding))
        rank = len(a_rows[-1])
        table.append([update.adapter, start, rank])
        start += rank
    device = matrix.parts[0].weight.device
    adapters = Adapters(
        a=torch.cat(a_rows).to(device, matrix.dtype).contiguous(),
        b=torch.cat(b_rows).to(device, matrix.dtype).contiguous(),
        table=torch.tensor(table, dtype=torch.int32, device=device),
        max_rank=max(map(len, a_rows)),
    )
    return replace(matrix, adapters=adapters)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    def formats(matrix: Matrix) -> object:
        return [(part.outputs, part.format) for part in matrix.parts]

    if any(formats(each) != formats(matrices[0]) for each in matrices):
        raise BackendError("on a GPU, all the experts of a layer must be quantized alike")
    parts = [stack_parts(same) for same in zip(*(each.parts for each in matrices), strict=True)]
    return replace(matrices[0], parts=parts)


def stack_parts(parts: Sequence[Part]) -> Part:
    first = parts[0]
    fields = stack_tensors([vars(part) for part in parts])
    if first.tables:
        tables = [part.tables._asdict() for part in parts if part.tables]
        fields["tables"] = first.tables._replace(**stack_tensors(tables))
    return replace(first, **fields)


def stack_tensors(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    names = [name for name, value in records[0].items() if isinstance(value, Tensor)]
    return {name: torch.stack([record[name] for record in records]) for name in names}
