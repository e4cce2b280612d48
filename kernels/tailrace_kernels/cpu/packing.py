"""Packs matrices, and makes the handles by which the CPU kernels know them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import _tailrace_cpu as native
import torch
from torch import Tensor

from tailrace_kernels.cpu.layout import PanelLayout
from tailrace_kernels.lora import merge_updates
from tailrace_kernels.memory import Arena
from tailrace_kernels.ops import Layout, dtype_name
from tailrace_kernels.params import Activation, LoraUpdate, is_gated, unpack_activation
from tailrace_kernels.quantized_weight import COLUMN_FIELDS, MixedWeight, Weight


@dataclass(frozen=True)
class Panels:
    """A packed matrix."""

    handle: Any  # a native.Weight
    inputs: int
    outputs: int  # after the activation
    unpacked_rows: int  # twice `outputs` with a gated activation
    dtype: torch.dtype  # before any quantization
    layout: Layout
    storage: object  # keeps alive the rest of what `handle` and `adapters` point to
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
    """Packs for the SIMD vectors of a native.Device. See `Ops.pack` and `Ops.pack_lora`."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._arena = Arena()

    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Panels:
        rows = weight.shape[0]
        if is_gated(activation) and rows % 2:
            raise ValueError(f"a gated matrix needs an even number of rows, not {rows}")
        return self.from_layout(self._lay_out(weight, activation), bias, activation)

    def from_layout(self, layout: Layout, bias: Tensor | None, activation: Activation) -> Panels:
        rows, inputs = layout["shape"]
        if bias is not None:
            if bias.shape != (rows,):
                raise ValueError(f"a bias of shape {list(bias.shape)} for a matrix of {rows} rows")
            bias = self._panel_layout(activation).split(bias.float()[:, None]).contiguous()
        parts = [self.from_layout(part, None, "none") for part in layout.get("parts", [])]
        stack = native.Stack([part.handle for part in parts]) if parts else None
        quantization = self._quantization(layout) if "quantization" in layout else None
        outputs = rows // 2 if is_gated(activation) else rows
        name, alpha, limit = unpack_activation(activation)
        handle = native.Weight(
            panels=address(layout.get("panels")),
            bias=address(bias),
            dtype=native.Dtype[layout.get("scale_dtype", layout["dtype"])],
            activation=native.Activation[name],
            inputs=inputs,
            outputs=outputs,
            alpha=alpha,
            limit=limit,
            quantization=quantization,
            parts=stack,
        )
        return Panels(
            handle=handle,
            inputs=inputs,
            outputs=outputs,
            unpacked_rows=rows,
            dtype=getattr(torch, layout["dtype"]),
            layout=layout,
            storage=(bias, parts, stack, quantization),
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

    def _lay_out(self, weight: Weight, activation: Activation) -> Layout:
        layout: Layout = {"shape": list(weight.shape), "dtype": dtype_name(weight.dtype)}
        if isinstance(weight, MixedWeight):
            return layout | {"parts": [self._lay_out(part, "none") for part in weight.parts]}
        if isinstance(weight, Tensor):
            return layout | {"panels": self._keep(self._panel_layout(activation).plain(weight))}
        multipliers = "none"
        if weight.multipliers is not None:
            multipliers = "int8" if weight.multipliers.dtype == torch.int8 else "fp8"
        layout["panels"] = self._keep(self._panel_layout(activation).quantized(weight))
        layout["scale_dtype"] = dtype_name(weight.scales.dtype)
        layout["quantization"] = {
            "kind": weight.kind,
            "multipliers": multipliers,
            "offsets": next(iter(weight.tensors(["mins", "zeros"])), "none"),
            "group_size": weight.group_size,
            "block_size": weight.block_size,
            "depth": weight.codes.shape[1],
            "zero": weight.zero,
        }
        columns = weight.tensors(COLUMN_FIELDS)
        return layout | {name: self._keep(tensor) for name, tensor in columns.items()}

    def _quantization(self, layout: Layout) -> Any:
        fields = layout["quantization"]
        return native.Quantization(
            device=self._device,
            kind=native.Kind[fields["kind"]],
            multipliers=native.Multipliers[fields["multipliers"]],
            offsets=native.Offsets[fields["offsets"]],
            group_size=fields["group_size"],
            block_size=fields["block_size"],
            depth=fields["depth"],
            panel_bytes=layout["panels"].shape[1],
            zero=fields["zero"],
            input_order=address(layout.get("input_order")),
            input_scales=address(layout.get("input_scales")),
        )

    def _panel_layout(self, activation: Activation) -> PanelLayout:
        return PanelLayout(self._device.lanes, is_gated=is_gated(activation))

    def _keep(self, panels: Tensor) -> Tensor:
        memory = torch.from_numpy(self._arena.take(panels.nbytes))
        return memory.view(panels.dtype).view(panels.shape).copy_(panels)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
