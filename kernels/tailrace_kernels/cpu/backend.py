"""The ops on the native kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import _tailrace_cpu as native
import torch
from torch import Tensor

from tailrace_kernels.cpu import mixers
from tailrace_kernels.cpu.launcher import Launcher
from tailrace_kernels.cpu.packing import Packer, Panels, PanelStack
from tailrace_kernels.cpu.replay import Recording, TorchOpGuard
from tailrace_kernels.lora import rows_and_adapters
from tailrace_kernels.ops import Batch, Layout, Ops, PagedCache, SamplingTable, dtype_name
from tailrace_kernels.params import (
    GATE_FORMULAS,
    Activation,
    Attention,
    Conv,
    GateActivation,
    LoraUpdate,
    Norm,
    Recurrence,
    Routing,
)
from tailrace_kernels.quantized_weight import Weight


class CpuOps(Ops[Panels]):
    """Activations are float32. A token's bits depend on neither its batch nor the thread count.

    Every tensor's shape, dtype and contiguity are checked. The values of indexes (token ids, rows,
    positions and block ids) are not: the caller must keep them in range.
    """

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or native.instruction_sets()[0]
        self.description = f"native CPU kernels ({instruction_set}, {threads} threads)"
        self._launch = Launcher(native.Device(instruction_set, threads))
        self._packer = Packer(self._launch.device)
        self.layout_name = f"cpu, {self._launch.device.lanes} lanes"
        self._wanted: Tensor | None = None

    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Panels:
        return self._packer.pack(weight, bias, activation)

    def to_layout(self, packed: Panels) -> Layout:
        return packed.layout

    def from_layout(self, layout: Layout, bias: Tensor | None, activation: Activation) -> Panels:
        return self._packer.from_layout(layout, bias, activation)

    def pack_lora(self, weight: Panels, updates: Sequence[LoraUpdate]) -> Panels:
        return self._packer.pack_lora(weight, updates)

    def stack(self, weights: Sequence[Panels]) -> PanelStack:
        return PanelStack(weights)

    def kv_block_shape(
        self, num_kv_heads: int, head_dim: int, block_size: int, *, is_latent: bool = False
    ) -> tuple[int, ...]:
        return mixers.kv_block_shape(num_kv_heads, head_dim, block_size, is_latent=is_latent)

    def embed(self, ids: Tensor, table: Panels) -> Tensor:
        if "parts" in table.layout:
            raise ValueError("a matrix of several formats cannot be an embedding table")
        launch = self._launch
        tokens = ids.shape[0]
        return launch(
            native.Program.embed,
            out=launch.new_output(tokens, table.inputs),
            ids=launch.ints("ids", ids, tokens),
            table=launch.handle(table),
        )

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        launch = self._launch
        tokens = x.shape[0]
        width = norm.weight.shape[0]
        group_size = norm.group_size or width
        if width % group_size:
            raise ValueError(f"a norm's groups of {group_size} do not fill its {width} columns")
        return launch(
            native.Program.norm,
            out=launch.new_output(tokens, width),
            x=launch.view("x", x, (tokens, width)),
            add=launch.address("add", add, (tokens, width)),
            weight=launch.address("norm.weight", norm.weight, (width,)),
            bias=launch.address("norm.bias", norm.bias, (width,)),
            width=width,
            group_size=group_size,
            eps=norm.eps,
        )

    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        return self._pointwise(GATE_FORMULAS[activation], x, gate)

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
        return self._pointwise("scaled_sum", x, add, factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._pointwise("soft_cap", x, None, cap)

    def _pointwise(self, formula: str, x: Tensor, y: Tensor | None, constant: float = 0) -> Tensor:
        launch = self._launch
        tokens, width = x.shape
        y_width = 1 if y is not None and y.shape[1] == 1 else width
        return launch(
            native.Program.pointwise,
            out=launch.new_output(tokens, width),
            formula=native.Formula[formula],
            x=launch.view("x", x, (tokens, width)),
            y=launch.view("y", y, (tokens, y_width)),
            width=width,
            y_width=y_width,
            constant=constant,
        )

    def linear(self, x: Tensor, weight: Panels, batch: Batch | None = None) -> Tensor:
        launch = self._launch
        tokens = x.shape[0]
        update = self._lora(x, weight, batch) if weight.adapters else None
        return launch(
            native.Program.linear,
            out=launch.new_output(tokens, weight.outputs),
            x=launch.address("x", x, (tokens, weight.inputs)),
            weight=launch.handle(weight),
            wanted=launch.ints("wanted", self._wanted, tokens),
            add=launch.address("update", update, (tokens, weight.unpacked_rows)),
        )

    def _lora(self, x: Tensor, weight: Panels, batch: Batch | None) -> Tensor:
        launch = self._launch
        tokens = x.shape[0]
        rows, adapters = rows_and_adapters(batch)
        return launch(
            native.Program.lora,
            out=launch.new_output(tokens, weight.unpacked_rows),
            x=launch.address("x", x, (tokens, weight.inputs)),
            adapters=weight.adapters,
            rows=launch.ints("batch.rows", rows, tokens),
            adapter_of_row=launch.ints("batch.adapters", adapters, len(adapters)),
            wanted=launch.ints("wanted", self._wanted, tokens),
        )

    def linear_per_head(self, x: Tensor, weights: PanelStack) -> Tensor:
        launch = self._launch
        tokens = x.shape[0]
        return launch(
            native.Program.linear_per_head,
            out=launch.new_output(tokens, weights.count * weights.outputs),
            x=launch.address("x", x, (tokens, weights.count * weights.inputs)),
            stack=launch.handle(weights),
        )

    def experts(
        self, x: Tensor, router_logits: Tensor, routing: Routing, up: PanelStack, down: PanelStack
    ) -> Tensor:
        launch = self._launch
        tokens = x.shape[0]
        routing.check(up.count)
        if (down.count, down.inputs) != (up.count, up.outputs):
            raise ValueError("the experts' down matrices do not fit their up matrices")
        return launch(
            native.Program.experts,
            out=launch.new_output(tokens, down.outputs),
            x=launch.address("x", x, (tokens, up.inputs)),
            router_logits=launch.address("router_logits", router_logits, (tokens, up.count)),
            up=launch.handle(up),
            down=launch.handle(down),
            top_k=routing.top_k,
            num_groups=routing.num_groups,
            top_groups=routing.top_groups,
            uses_sigmoid=routing.scoring == "sigmoid",
            renormalizes=routing.renormalizes,
            bias=launch.address("routing.bias", routing.bias, (up.count,)),
            scales=launch.address("routing.scales", routing.scales, (up.count,)),
            wanted=launch.ints("wanted", self._wanted, tokens),
        )

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Attention,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        dtype = cache.blocks.dtype
        if dtype not in self.kv_dtypes:
            raise ValueError(f"the CPU kernels have no KV cache of {dtype_name(dtype)}")
        return mixers.attention(self._launch, q, k, v, layer, cache, batch, self._wanted)

    def conv(self, x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
        return mixers.conv(self._launch, x, layer, states, batch)

    def recurrence(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor | None,
        layer: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        return mixers.recurrence(self._launch, q, k, v, dt, beta, layer, states, batch)

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        launch = self._launch
        tokens, vocab_size = logits.shape
        table_shape = (table.temperature.shape[0],)
        return launch(
            native.Program.sample,
            out=torch.empty(tokens, dtype=torch.int32),
            logits=launch.address("logits", logits, (tokens, vocab_size)),
            rows=launch.ints("rows", rows, tokens),
            positions=launch.ints("positions", positions, tokens),
            temperature=launch.address("table.temperature", table.temperature, table_shape),
            top_p=launch.address("table.top_p", table.top_p, table_shape),
            min_p=launch.address("table.min_p", table.min_p, table_shape),
            top_k=launch.address("table.top_k", table.top_k, table_shape, torch.int32),
            seed=launch.address("table.seed", table.seed, table_shape, torch.int64),
            vocab_size=vocab_size,
        )

    def host_callback(self, callback: Callable[..., object], *tensors: Tensor) -> None:
        if self._launch.recording:
            self._launch.recording.add_callback(callback, tensors)
        else:
            callback(*tensors)

    @contextmanager
    def skip_unneeded(self, wanted: Tensor | None) -> Iterator[None]:
        outer = self._wanted
        self._wanted = wanted
        try:
            yield
        finally:
            self._wanted = outer

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        recording = Recording(self._launch.device, num_tokens=len(batch.token_ids))
        self._launch.recording = recording
        try:
            with TorchOpGuard(recording):
                result = forward(batch)
        finally:
            self._launch.recording = None
        recording.check_rows(len(result))
        return partial(recording.replay, result)
