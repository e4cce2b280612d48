"""Rearranges a matrix into panels, as csrc/ops.h and csrc/quantized/codes.h describe them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.quantized_weight import BLOCK_FIELDS, GROUP_FIELDS, QuantizedWeight

INPUTS_PER_STEP = {"int8": 2, "iq4": 2, "fp8": 1}
DEFAULT_INPUTS_PER_STEP = 4


@dataclass(frozen=True)
class PanelLayout:
    lanes: int  # the floats in a SIMD vector
    is_gated: bool

    def split(self, matrix: Tensor) -> Tensor:
        """Split a matrix's rows into panels, as [panel, vector, lane, column]."""
        columns = matrix.shape[1]
        if self.is_gated:
            gate_and_up = pad_rows(matrix.reshape(2, -1, columns), self.lanes)
            return gate_and_up.reshape(2, -1, self.lanes, columns).transpose(0, 1)
        return pad_rows(matrix, 2 * self.lanes).reshape(-1, 2, self.lanes, columns)

    def plain(self, matrix: Tensor) -> Tensor:
        panels = self.split(matrix)
        if matrix.dtype == torch.bfloat16:
            return panels.permute(0, 3, 2, 1)  # [panel, input, lane, vector]
        return panels.permute(0, 3, 1, 2)  # [panel, input, vector, lane]

    def quantized(self, weight: QuantizedWeight) -> Tensor:
        """Return bytes, as [panel, byte]."""
        groups_per_block = weight.block_size // weight.group_size

        def by_block(by_group: Tensor) -> Tensor:
            padded = pad_rows(by_group, groups_per_block)
            return torch.unflatten(padded, 1, (-1, groups_per_block)).flatten(2)

        # Each of these is [panel, block, byte].
        sections = [self._rows(each) for each in weight.tensors(BLOCK_FIELDS).values()]
        multipliers = [each.view(torch.uint8) for each in weight.tensors(GROUP_FIELDS).values()]
        if multipliers:
            sections.append(by_block(torch.cat([self._rows(each) for each in multipliers], dim=2)))
        codes = self._codes(weight)
        sections.append(by_block(codes))

        panels = torch.cat(sections, dim=2).flatten(1)
        missing_groups = -codes.shape[1] % groups_per_block
        return panels[:, : panels.shape[1] - missing_groups * codes.shape[2]]

    def _rows(self, matrix: Tensor) -> Tensor:
        """Return the bytes of each column's channels, as [panel, column, byte]."""
        return self.plain(matrix).flatten(2).contiguous().view(torch.uint8)

    def _codes(self, weight: QuantizedWeight) -> Tensor:
        """Return bytes, as [panel, group, byte]."""
        step_size = INPUTS_PER_STEP.get(weight.kind, DEFAULT_INPUTS_PER_STEP)
        # A step's codes move as one integer, which is several times as fast as byte by byte.
        step_type = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[step_size]
        steps = self.split(weight.codes.contiguous().view(step_type))
        steps = steps.permute(0, 3, 1, 2).contiguous().view(torch.uint8)
        # [panel, group, step, vector, byte]
        codes = torch.unflatten(steps, 1, (-1, weight.group_size // step_size))
        if weight.kind == "fp8":
            return codes.flatten(2)
        if weight.kind in ("int8", "iq4"):
            words = torch.stack(codes.unbind(3), dim=-1).flatten(3)
            return (words if weight.kind == "int8" else merge_fields(words, 4)).flatten(2)
        fields = codes.flatten(2, 3)
        if weight.bits == 4:
            return merge_fields(fields, 4).flatten(2)
        planes = merge_fields(fields & 15, 4), merge_fields(fields >> 4, weight.bits - 4)
        return torch.cat(planes, dim=2).flatten(2)


def merge_fields(fields: Tensor, bits: int) -> Tensor:
    """Put consecutive vectors of [panel, group, vector, byte] into one, from the low bits up."""
    first, *others = torch.unflatten(fields, 2, (-1, 8 // bits)).unbind(3)
    for index, field in enumerate(others, start=1):
        first = first | field << index * bits
    return first


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-2] % multiple
    return functional.pad(tensor, (0, 0, 0, missing)) if missing else tensor
