"""Rearranges matrices into the panels that the CPU kernels read. csrc/ops.h gives the layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import _tailrace_cpu as native
import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.lora import merge_updates
from tailrace_kernels.memory import Arena
from tailrace_kernels.ops import dtype_name
from tailrace_kernels.params import Activation, LoraUpdate, is_gated, unpack_activation
from tailrace_kernels.quantize import quantize


@dataclass(frozen=True)
class Panels:
    """A packed matrix."""

    handle: Any  # a native.Weight
    inputs: int
    outputs: int  # after the activation
    unpacked_rows: int  # twice `outputs` with a gated activation
    dtype: torch.dtype  # before any quantization
    is_quantized: bool
    storage: object  # keeps alive the memory that `handle` and `adapters` point to
    adapters: Any = None  # a native.Adapters


class PanelStack:
    """Packed matrices of one shape."""

    def __init__(self, weights: Sequence[Panels]) -> None:
        self.count = len(weights)
        self.inputs = weights[0].inputs
        self.outputs = weights[0].outputs
        for weight in weights:
            if (weight.inputs, weight.outputs) != (self.inputs, self.outputs) or weight.adapters:
                raise ValueError("stacked matrices must have one shape, and no adapters")
        self.handle = native.Stack([weight.handle for weight in weights])
        self._storage = list(weights)


class Packer:
    """Packs for SIMD vectors of `lanes` floats. See `Ops.pack` and `Ops.pack_lora`."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._arena = Arena()

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Panels:
        rows, inputs = weight.shape
        if is_gated(activation) and rows % 2:
            raise ValueError(f"a gated matrix needs an even number of rows, not {rows}")
        if bias is not None and bias.shape != (rows,):
            raise ValueError(f"a bias of shape {list(bias.shape)} for a matrix of {rows} rows")
        if bits:
            panels = self._quantized_panels(weight, activation, bits)
        else:
            panels = self._plain_panels(weight, activation)
        memory = torch.from_numpy(self._arena.take(panels.nbytes))
        packed = memory.view(panels.dtype).view(panels.shape).copy_(panels)
        if bias is not None:
            bias = self._split(bias.float()[:, None], activation).contiguous()
        outputs = rows // 2 if is_gated(activation) else rows
        name, alpha, limit = unpack_activation(activation)
        handle = native.Weight(
            panels=packed.data_ptr(),
            bias=0 if bias is None else bias.data_ptr(),
            dtype=native.Dtype[dtype_name(weight.dtype)],
            activation=native.Activation[name],
            bits=bits or 0,
            inputs=inputs,
            outputs=outputs,
            alpha=alpha,
            limit=limit,
        )
        return Panels(
            handle=handle,
            inputs=inputs,
            outputs=outputs,
            unpacked_rows=rows,
            dtype=weight.dtype,
            is_quantized=bool(bits),
            storage=(packed, bias),
        )

    def pack_lora(self, weight: Panels, updates: Sequence[LoraUpdate]) -> Panels:
        if not updates:
            return weight
        adapters = native.Adapters()
        storage = [weight]
        for update in merge_updates(updates, weight.unpacked_rows, weight.inputs):
            a = self.pack(update.a.to(weight.dtype))
            b = self.pack(update.b.to(weight.dtype))
            adapters.add(number=update.adapter, a=a.handle, b=b.handle)
            storage += [a, b]
        return replace(weight, adapters=adapters, storage=storage)

    def _plain_panels(self, weight: Tensor, activation: Activation) -> Tensor:
        panels = self._split(weight, activation)
        if weight.dtype == torch.bfloat16:
            return panels.permute(0, 3, 2, 1)  # [panel, input, lane, vector]
        return panels.permute(0, 3, 1, 2)  # [panel, input, vector, lane]

    def _quantized_panels(self, weight: Tensor, activation: Activation, bits: int) -> Tensor:
        """Return bytes as [panel, group, byte], in the layout that csrc/quantized.h gives."""
        values, scales = quantize(weight, bits)
        scales = self._split(scales, activation).permute(0, 3, 2, 1).flatten(2)
        fields = self._split(values.flatten(1), activation).view(torch.uint8)
        # [panel, vector, lane, group, word, pair of inputs, input of the pair]
        fields = fields.unflatten(3, (values.shape[1], -1, 8 // bits, 2))
        # [panel, group, word, lane, input of the pair, pair of inputs, vector]
        fields = fields.permute(0, 3, 4, 2, 6, 5, 1)
        if bits == 4:
            fields = (fields[..., 0] & 15) | (fields[..., 1] << 4)
        return torch.cat([scales.contiguous().view(torch.uint8), fields.flatten(2)], dim=2)

    def _split(self, matrix: Tensor, activation: Activation) -> Tensor:
        """Split a matrix's rows into panels, as [panel, vector, lane, column]."""
        columns = matrix.shape[1]
        if is_gated(activation):
            gate_and_up = pad_rows(matrix.reshape(2, -1, columns), self._lanes)
            return gate_and_up.reshape(2, -1, self._lanes, columns).transpose(0, 1)
        return pad_rows(matrix, 2 * self._lanes).reshape(-1, 2, self._lanes, columns)


def pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -matrix.shape[-2] % multiple
    return functional.pad(matrix, (0, 0, 0, missing)) if missing else matrix
