"""The GPU's forms of a matrix and of its LoRA adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.kernels.matmul import PIECE
from tailrace_kernels.gpu.launch import MIN_TENSOR_CORE_SIDE
from tailrace_kernels.lora import merge_updates
from tailrace_kernels.params import Activation, LoraUpdate
from tailrace_kernels.quantize import quantize


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters of one matrix, in the layout that kernels/lora.py describes."""

    a: Tensor
    b: Tensor
    table: Tensor
    max_rank: int


@dataclass(frozen=True)
class Matrix:
    """In a stack, `weight`, `scales` and `bias` have one more dim, in front.

    kernels/matmul.py describes the layout of a quantized one.
    """

    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    activation: Activation
    bits: int  # 0 unless it is quantized
    inputs: int
    dtype: torch.dtype  # before any quantization
    adapters: Adapters | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]


def pack(weight: Tensor, bias: Tensor | None, activation: Activation, bits: int | None) -> Matrix:
    plain = Matrix(
        weight=weight.contiguous(),
        scales=None,
        bias=None if bias is None else bias.to(weight).contiguous(),
        activation=activation,
        bits=0,
        inputs=weight.shape[1],
        dtype=weight.dtype,
    )
    if not bits:
        return plain
    values, scales = quantize(functional.pad(weight, (0, -plain.inputs % PIECE.value)), bits)
    scale_pairs = scales.contiguous().view(torch.int32).T.contiguous()
    return replace(plain, weight=pack_words(values, bits), scales=scale_pairs, bits=bits)


def pack_words(values: Tensor, bits: int) -> Tensor:
    """Turn int8 [outputs, groups, group] into int32 [outputs, words]."""
    if bits == 4:
        nibbles = (values + 8).view(torch.uint8)
        values = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    # Two bytes make the half of a word that belongs to one input.
    return torch.stack([values[:, 0::2], values[:, 1::2]], dim=-1).flatten(1).view(torch.int32)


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
    device = matrix.weight.device
    adapters = Adapters(
        a=torch.cat(a_rows).to(device, matrix.dtype).contiguous(),
        b=torch.cat(b_rows).to(device, matrix.dtype).contiguous(),
        table=torch.tensor(table, dtype=torch.int32, device=device),
        max_rank=max(map(len, a_rows)),
    )
    return replace(matrix, adapters=adapters)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    tensors: dict[str, Any] = {}
    for name in "weight", "scales", "bias":
        if getattr(matrices[0], name) is not None:
            tensors[name] = torch.stack([getattr(each, name) for each in matrices])
    return replace(matrices[0], **tensors)
