"""Checks each op's tensors, and hands their addresses to the native kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import _tailrace_cpu as native
import torch
from torch import Tensor

from tailrace_kernels.cpu.packing import Packer, Panels
from tailrace_kernels.cpu.replay import Recording, TorchOpGuard
from tailrace_kernels.lora import rows_and_adapters
from tailrace_kernels.memory import Scratch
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

WIDEST_VECTOR = 16  # the floats in an AVX-512 register


class CpuOps(Ops[Panels]):
    """Activations are float32. A token's bits depend on neither its batch nor the thread count.

    Every tensor's shape, dtype and contiguity are checked. The values of indexes (token ids, rows,
    positions and block ids) are not: the caller must keep them in range.
    """

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or native.instruction_sets()[0]
        self.description = f"native CPU kernels ({instruction_set}, {threads} threads)"
        self._device = native.Device(instruction_set, threads)
        self._packer = Packer(self._device.lanes)
        self._scratch = Scratch()
        self._recording: Recording | None = None
        self._wanted: Tensor | None = None

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Panels:
        return self._packer.pack(weight, bias, activation, bits)

    def pack_lora(self, weight: Panels, updates: Sequence[LoraUpdate]) -> Panels:
        return self._packer.pack_lora(weight, updates)

    def kv_block_shape(self, num_kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        if block_size < WIDEST_VECTOR or block_size.bit_count() != 1:
            raise ValueError(
                f"the CPU kernels need a block size that is a power of two from 16 up, "
                f"not {block_size}"
            )
        padded_dim = head_dim + -head_dim % WIDEST_VECTOR
        return num_kv_heads, 2, block_size, padded_dim

    def embed(self, ids: Tensor, table: Panels) -> Tensor:
        if table.is_quantized:
            raise ValueError("a quantized matrix cannot be an embedding table")
        tokens = ids.shape[0]
        return self._launch(
            native.Program.embed,
            out=self._new_output(tokens, table.inputs),
            ids=self._address("ids", ids, (tokens,), torch.int32),
            table=self._handle(table),
        )

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        tokens = x.shape[0]
        width = norm.weight.shape[0]
        return self._launch(
            native.Program.norm,
            out=self._new_output(tokens, width),
            x=self._address("x", x, (tokens, width)),
            add=self._address("add", add, (tokens, width)),
            weight=self._address("norm.weight", norm.weight, (width,)),
            bias=self._address("norm.bias", norm.bias, (width,)),
            width=width,
            eps=norm.eps,
        )

    def linear(self, x: Tensor, weight: Panels, batch: Batch | None = None) -> Tensor:
        tokens = x.shape[0]
        update = self._lora(x, weight, batch) if weight.adapters else None
        return self._launch(
            native.Program.linear,
            out=self._new_output(tokens, weight.outputs),
            x=self._address("x", x, (tokens, weight.inputs)),
            weight=self._handle(weight),
            wanted=self._address("wanted", self._wanted, (tokens,), torch.int32),
            add=self._address("update", update, (tokens, weight.unpacked_rows)),
        )

    def _lora(self, x: Tensor, weight: Panels, batch: Batch | None) -> Tensor:
        tokens = x.shape[0]
        rows, adapters = rows_and_adapters(batch)
        return self._launch(
            native.Program.lora,
            out=self._new_output(tokens, weight.unpacked_rows),
            x=self._address("x", x, (tokens, weight.inputs)),
            adapters=weight.adapters,
            rows=self._address("batch.rows", rows, (tokens,), torch.int32),
            adapter_of_row=self._address("batch.adapters", adapters, (len(adapters),), torch.int32),
            wanted=self._address("wanted", self._wanted, (tokens,), torch.int32),
        )

    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        tokens = qkv.shape[0]
        head_dim = layer.head_dim
        qkv_width = (layer.num_heads + 2 * layer.num_kv_heads) * head_dim
        blocks = cache.blocks
        if blocks.dtype not in self.kv_dtypes:
            raise ValueError(f"the CPU kernels have no KV cache of {dtype_name(blocks.dtype)}")
        block_size = blocks.shape[-2]
        blocks_shape = (len(blocks), *self.kv_block_shape(layer.num_kv_heads, head_dim, block_size))
        tables = cache.block_tables
        tables_shape = (len(tables), tables.shape[-1])
        rope_positions = 0 if layer.rope is None else len(layer.rope)
        q_norm, k_norm, eps = layer.qk_norms()
        return self._launch(
            native.Program.attention,
            out=self._new_output(tokens, layer.num_heads * head_dim),
            qkv=self._address("qkv", qkv, (tokens, qkv_width)),
            cache=self._address("cache.blocks", blocks, blocks_shape, blocks.dtype),
            dtype=native.Dtype[dtype_name(blocks.dtype)],
            positions=self._address("batch.positions", batch.positions, (tokens,), torch.int32),
            rows=self._address("batch.rows", batch.rows, (tokens,), torch.int32),
            block_tables=self._address("cache.block_tables", tables, tables_shape, torch.int32),
            rope=self._address("rope", layer.rope, (rope_positions, head_dim)),
            q_norm=self._address("q_norm.weight", q_norm, (head_dim,)),
            k_norm=self._address("k_norm.weight", k_norm, (head_dim,)),
            max_blocks=tables_shape[1],
            block_size=block_size,
            num_heads=layer.num_heads,
            num_kv_heads=layer.num_kv_heads,
            head_dim=head_dim,
            padded_dim=blocks_shape[-1],
            sliding_window=layer.sliding_window or 0,
            scale=layer.scale,
            eps=eps,
            wanted=self._address("wanted", self._wanted, (tokens,), torch.int32),
        )

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        tokens, vocab_size = logits.shape
        table_shape = (table.temperature.shape[0],)
        return self._launch(
            native.Program.sample,
            out=torch.empty(tokens, dtype=torch.int32),
            logits=self._address("logits", logits, (tokens, vocab_size)),
            rows=self._address("rows", rows, (tokens,), torch.int32),
            positions=self._address("positions", positions, (tokens,), torch.int32),
            temperature=self._address("table.temperature", table.temperature, table_shape),
            top_p=self._address("table.top_p", table.top_p, table_shape),
            min_p=self._address("table.min_p", table.min_p, table_shape),
            top_k=self._address("table.top_k", table.top_k, table_shape, torch.int32),
            seed=self._address("table.seed", table.seed, table_shape, torch.int64),
            vocab_size=vocab_size,
        )

    def host_callback(self, callback: Callable[..., object], *tensors: Tensor) -> None:
        if self._recording:
            self._recording.add_callback(callback, tensors)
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
        recording = Recording(self._device, num_tokens=len(batch.token_ids))
        self._recording = recording
        try:
            with TorchOpGuard(recording):
                result = forward(batch)
        finally:
            self._recording = None
        recording.check_rows(len(result))
        return partial(recording.replay, result)

    def _new_output(self, tokens: int, width: int) -> Tensor:
        scratch = self._recording.scratch if self._recording else self._scratch
        return scratch.take(tokens, width)

    def _handle(self, weight: Panels) -> Any:
        if self._recording:
            self._recording.keep_alive(weight)
        return weight.handle

    def _address(
        self,
        name: str,
        tensor: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
    ) -> int:
        """Check a tensor that a kernel will use, and return its address, or 0 for None."""
        if tensor is None:
            return 0
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"the CPU kernels need {name} as {dtype_name(dtype)} {list(shape)} on the CPU, "
                f"not {dtype_name(tensor.dtype)} {list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous():
            raise ValueError(f"the CPU kernels need {name} to be contiguous")
        if self._recording:
            self._recording.keep_alive(tensor)
        return tensor.data_ptr()

    def _launch(self, kernel: Callable[..., None], *, out: Tensor, **arguments: object) -> Tensor:
        """Run a kernel now, or append it to the pass that is being recorded."""
        tokens = out.shape[0]
        if self._recording:
            self._recording.keep_alive(out)
            kernel(self._recording.program_for(tokens), out=out.data_ptr(), **arguments)
        else:
            program = native.Program(self._device)
            kernel(program, out=out.data_ptr(), **arguments)
            program.run(tokens)
        return out
