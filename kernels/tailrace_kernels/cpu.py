"""The native CPU back end. Activations are float32; results do not depend on the batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import _tailrace_cpu as native
import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.lora import merge_updates, rows_and_adapters
from tailrace_kernels.memory import Arena, Scratch
from tailrace_kernels.ops import (
    Activation,
    Attention,
    Batch,
    LoraUpdate,
    Norm,
    Ops,
    PagedCache,
    SamplingTable,
    dtype_name,
)
from tailrace_kernels.quantize import quantize

WIDEST_VECTOR = 16


@dataclass(frozen=True)
class Panels:
    """A packed matrix; csrc/ops.h gives the layout."""

    handle: Any
    inputs: int
    outputs: int
    unpacked_rows: int  # twice `outputs` for swiglu
    dtype: torch.dtype  # before any quantization
    storage: object  # keeps alive the memory that the handles point to
    adapters: Any = None  # a native.Adapters


@dataclass
class Recording:
    program: Any  # takes the next ops
    steps: list[Callable[[int], object]] = field(default_factory=list)
    scratch: Scratch = field(default_factory=Scratch)


class CpuOps(Ops[Panels]):
    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or native.instruction_sets()[0]
        self.description = f"native CPU kernels ({instruction_set}, {threads} threads)"
        self._device = native.Device(instruction_set, threads)
        self._weights = Arena()
        self._scratch = Scratch()
        self._recording: Recording | None = None
        self._wanted = 0  # an address

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Panels:
        if bits:
            panels = self._quantized_panels(weight, activation, bits)
        else:
            panels = self._in_panels(weight, activation)  # [panel, vector, lane, input]
            interleaved = weight.dtype == torch.bfloat16
            panels = panels.permute(0, 3, 2, 1) if interleaved else panels.permute(0, 3, 1, 2)
        memory = torch.from_numpy(self._weights.take(panels.nbytes))
        packed = memory.view(panels.dtype).view(panels.shape).copy_(panels)
        if bias is not None:
            bias = self._in_panels(bias.float()[:, None], activation).contiguous()
        inputs, outputs = weight.shape[1], len(weight) // (2 if activation == "swiglu" else 1)
        kinds = native.Dtype[dtype_name(weight.dtype)], native.Activation[activation]
        handle = native.Weight(address(packed), address(bias), *kinds, bits or 0, inputs, outputs)
        return Panels(handle, inputs, outputs, len(weight), weight.dtype, (packed, bias))

    def pack_lora(self, weight: Panels, updates: Sequence[LoraUpdate]) -> Panels:
        if not updates:
            return weight
        adapters = native.Adapters()
        storage = [weight]
        for update in merge_updates(updates, weight.unpacked_rows, weight.inputs):
            a = self.pack(update.a.to(weight.dtype))
            b = self.pack(update.b.to(weight.dtype))
            adapters.add(update.adapter, a.handle, b.handle)
            storage += [a, b]
        return replace(weight, adapters=adapters, storage=storage)

    def _quantized_panels(self, weight: Tensor, activation: Activation, bits: int) -> Tensor:
        values, scales = quantize(weight, bits)
        scales = self._in_panels(scales, activation).permute(0, 3, 2, 1).flatten(2)
        fields = self._in_panels(values.flatten(1), activation).view(torch.uint8)
        # [panel, vector, lane, group, word, pair, 2] to [panel, group, word, lane, 2, pair, vector]
        fields = fields.unflatten(3, (values.shape[1], -1, 8 // bits, 2)).permute(
            0, 3, 4, 2, 6, 5, 1
        )
        if bits == 4:
            fields = fields[..., 0] & 15 | fields[..., 1] << 4
        return torch.cat([scales.contiguous().view(torch.uint8), fields.flatten(2)], dim=2)

    def _in_panels(self, weight: Tensor, activation: Activation) -> Tensor:
        lanes, inputs = self._device.lanes, weight.shape[1]
        if activation == "swiglu":
            halves = pad_rows(weight.reshape(2, -1, inputs), lanes)
            return halves.reshape(2, -1, lanes, inputs).transpose(0, 1)
        return pad_rows(weight, 2 * lanes).reshape(-1, 2, lanes, inputs)

    def kv_block_shape(self, kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        if block_size < WIDEST_VECTOR or block_size.bit_count() != 1:
            raise ValueError(f"the CPU kernels need a power of two from 16 up, not {block_size}")
        return kv_heads, 2, block_size, head_dim + -head_dim % WIDEST_VECTOR

    def embed(self, ids: Tensor, table: Panels) -> Tensor:
        return self._run("embed", self._take(ids, table.inputs), address(ids), table.handle)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        width = len(norm.weight)
        tensors = map(address, (x, add, norm.weight, norm.bias))
        return self._run("norm", self._take(x, width), *tensors, width, norm.eps)

    def linear(self, x: Tensor, weight: Panels, batch: Batch | None = None) -> Tensor:
        if x.shape[1] != weight.inputs:
            raise ValueError(f"{x.shape[1]} activations for a matrix of {weight.inputs} inputs")
        add = self._lora(x, weight, batch) if weight.adapters else None
        out = self._take(x, weight.outputs)
        return self._run("linear", out, address(x), weight.handle, address(add), self._wanted)

    def _lora(self, x: Tensor, weight: Panels, batch: Batch | None) -> Tensor:
        tensors = map(address, rows_and_adapters(batch))
        out = self._take(x, weight.unpacked_rows)
        return self._run("lora", out, address(x), weight.adapters, *tensors, self._wanted)

    def host_callback(self, change: Callable[..., object], *tensors: Tensor) -> None:
        if not (recording := self._recording):
            change(*tensors)
            return
        recording.steps += recording.program.run, partial(change_first, change, tensors)
        recording.program = native.Program(self._device)

    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        norms = [norm.weight if norm else None for norm in (layer.q_norm, layer.k_norm)]
        tensors = batch.positions, batch.rows, cache.block_tables, layer.rope, *norms
        block_size, padded_dim = cache.blocks.shape[-2:]
        return self._run(
            "attention",
            self._take(qkv, layer.heads * layer.head_dim),
            *(address(qkv), address(cache.blocks), native.Dtype[dtype_name(cache.blocks.dtype)]),
            *map(address, tensors),
            *(cache.block_tables.shape[1], block_size),
            *(layer.heads, layer.kv_heads, layer.head_dim, padded_dim, layer.window or 0),
            *(layer.scale, layer.q_norm.eps if layer.q_norm else 0.0, self._wanted),
        )

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        count, vocab_size = logits.shape
        options = table.temperature, table.top_p, table.min_p, table.top_k, table.seed
        tensors = map(address, (logits, rows, positions, *options))
        return self._run("sample", torch.empty(count, dtype=torch.int32), *tensors, vocab_size)

    @contextmanager
    def skip_unneeded(self, wanted: Tensor | None) -> Iterator[None]:
        self._wanted = address(wanted)
        try:
            yield
        finally:
            self._wanted = 0

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        recording = self._recording = Recording(native.Program(self._device))
        try:
            out = forward(batch)
        finally:
            self._recording = None
        recording.steps.append(recording.program.run)
        return Replay(recording, out, (forward, batch))

    def _take(self, like: Tensor, width: int) -> Tensor:
        scratch = self._recording.scratch if self._recording else self._scratch
        return scratch.take(like.shape[0], width)

    def _run(self, kernel: str, out: Tensor, *arguments: object) -> Tensor:
        program = self._recording.program if self._recording else native.Program(self._device)
        getattr(program, kernel)(*arguments, out.data_ptr())
        if not self._recording:
            program.run(out.shape[0])
        return out


@dataclass(frozen=True)
class Replay:
    recording: Recording
    out: Tensor
    owners: object  # of the tensors whose addresses the program holds

    def __call__(self, count: int) -> Tensor:
        for step in self.recording.steps:
            step(count)
        return self.out[:count]


def change_first(change: Callable[..., object], tensors: tuple[Tensor, ...], count: int) -> None:
    change(*(tensor[:count] for tensor in tensors))


def address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_contiguous():
        raise ValueError("the CPU kernels need contiguous tensors")
    return tensor.data_ptr()


def pad_rows(x: Tensor, multiple: int) -> Tensor:
    missing = -x.shape[-2] % multiple
    return functional.pad(x, (0, 0, 0, missing)) if missing else x
