"""Launches the Triton kernels. Activations have the weights' type."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu import attention, graphs, lora, matmul, rows, sample
from tailrace_kernels.lora import merge_updates, rows_and_adapters
from tailrace_kernels.ops import (
    Activation,
    Attention,
    Batch,
    LoraUpdate,
    Norm,
    Ops,
    PagedCache,
    SamplingTable,
)
from tailrace_kernels.quantize import GROUP, quantize

SPAN = 512
SHARERS = 16  # of one query's spans
FEW_PROGRAMS = 128  # about one for each multiprocessor
MOST_PARTS_BYTES = 128 << 20
NO_WINDOW = 2**30
HEADS_AT_ONCE = 8
LORA_BLOCK_M = 32
LORA_BLOCK_R = 16
LORA_BLOCK_N = 128


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters of one matrix, in the layout that gpu/lora.py describes."""

    a: Tensor
    b: Tensor
    table: Tensor
    max_rank: int


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    scales: Tensor | None
    bias: Tensor | None
    activation: Activation
    bits: int
    inputs: int
    dtype: torch.dtype  # before any quantization
    adapters: Adapters | None = None


class TritonOps(Ops[Matrix]):
    """On the CPU it runs only under TRITON_INTERPRET=1."""

    kv_dtypes = (*Ops.kv_dtypes, torch.float8_e4m3fn)

    def __init__(self, device: torch.device, *, deterministic: bool = False) -> None:
        self.device, self._deterministic = device, deterministic
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreted"
        self.description = f"Triton kernels ({place}{', deterministic' * deterministic})"
        self.span, self.few_programs = SPAN, FEW_PROGRAMS

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Matrix:
        weight, scales = weight.to(self.device).contiguous(), None
        bias = None if bias is None else bias.to(weight).contiguous()
        inputs = weight.shape[1]
        dtype = weight.dtype
        if bits:
            values, scales = quantize(weight, bits)
            weight, scales = values.flatten(1), scales.T.contiguous()
            if bits == 4:
                weight = weight[:, ::2] & 15 | weight[:, 1::2] << 4
        return Matrix(weight, scales, bias, activation, bits or 0, inputs, dtype)

    def pack_lora(self, weight: Matrix, updates: Sequence[LoraUpdate]) -> Matrix:
        if not updates:
            return weight
        merged = merge_updates(updates, len(weight.weight), weight.inputs)
        table = []
        start = 0
        for update in merged:
            table.append([update.adapter, start, len(update.a)])
            start += len(update.a)
        a = torch.cat([update.a for update in merged])
        b = torch.cat([update.b.T for update in merged])
        adapters = Adapters(
            a=a.to(self.device, weight.dtype).contiguous(),
            b=b.to(self.device, weight.dtype).contiguous(),
            table=torch.tensor(table, dtype=torch.int32, device=self.device),
            max_rank=max(len(update.a) for update in merged),
        )
        return replace(weight, adapters=adapters)

    def kv_block_shape(self, kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        return 2, kv_heads, block_size, head_dim

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table.weight.index_select(0, ids)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
        rows.add_norm[len(x),](
            *(x, add, norm.weight, norm.bias, out, x.shape[1], norm.eps),
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
        )
        return out

    def linear(self, x: Tensor, weight: Matrix, batch: Batch | None = None) -> Tensor:
        if weight.bits or self._deterministic:
            out = self._matmul(x, weight)
        else:
            out = functional.linear(x, weight.weight, weight.bias)
        if weight.adapters:
            self._add_lora(x, weight.adapters, batch, out)
        if weight.activation == "none":
            return out
        return self._activate(out, gated=weight.activation == "swiglu")

    def _activate(self, x: Tensor, *, gated: bool) -> Tensor:
        width = x.shape[1] // 2 if gated else x.shape[1]
        out = x.new_empty(len(x), width)
        rows.activate[len(x), triton.cdiv(width, 1024)](x, out, width, GATED=int(gated), BLOCK=1024)
        return out

    def _add_lora(self, x: Tensor, adapters: Adapters, batch: Batch | None, out: Tensor) -> None:
        token_rows, adapter_of_row = rows_and_adapters(batch)
        tokens, inputs = x.shape
        outputs = out.shape[1]
        shrunk = x.new_empty(tokens, adapters.max_rank)
        common = {
            "shrunk": shrunk,
            "rows": token_rows,
            "adapter_of_row": adapter_of_row,
            "table": adapters.table,
            "tokens": tokens,
            "max_rank": adapters.max_rank,
            "BLOCK_M": LORA_BLOCK_M,
            "BLOCK_R": LORA_BLOCK_R,
        }
        token_blocks = triton.cdiv(tokens, LORA_BLOCK_M)
        rank_blocks = triton.cdiv(adapters.max_rank, LORA_BLOCK_R)
        output_blocks = triton.cdiv(outputs, LORA_BLOCK_N)
        lora.lora_shrink[token_blocks, rank_blocks, len(adapters.table)](
            x=x, a=adapters.a, inputs=inputs, BLOCK_K=256 // x.itemsize, **common
        )
        lora.lora_expand[token_blocks, output_blocks, len(adapters.table)](
            b=adapters.b, out=out, outputs=outputs, BLOCK_N=LORA_BLOCK_N, **common
        )

    def _matmul(self, x: Tensor, w: Matrix) -> Tensor:
        (tokens, inputs), outputs = x.shape, len(w.weight)
        out = x.new_empty(tokens, outputs)
        # The tile's shape picks the instruction, so a deterministic engine has only one.
        few = tokens <= 32 and not self._deterministic
        block_m, block_n = (16, 32) if few else (64, 64)
        matmul.matmul[triton.cdiv(tokens, block_m), triton.cdiv(outputs, block_n)](
            *(x, w.weight, w.scales, w.bias, out, tokens, outputs, inputs),
            BITS=w.bits,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=GROUP.get(w.bits, 128 // x.itemsize),
            num_stages=4,
        )
        return out

    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        tokens, heads, kv_heads, dim = len(qkv), layer.heads, layer.kv_heads, layer.head_dim
        page, max_blocks = cache.blocks.shape[3], cache.block_tables.shape[1]
        shape = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "PAGE": page}
        places = batch.positions, batch.rows, cache.block_tables
        norms = [norm.weight if norm else None for norm in (layer.q_norm, layer.k_norm)]
        block_d = max(16, triton.next_power_of_2(dim))
        rows.rope_and_cache[tokens, triton.cdiv(heads + 2 * kv_heads, HEADS_AT_ONCE)](
            *(qkv, cache.blocks, *places, layer.rope, *norms, max_blocks),
            layer.q_norm.eps if layer.q_norm else 0.0,
            **shape,
            LARGEST=torch.finfo(cache.blocks.dtype).max,
            BLOCK_H=HEADS_AT_ONCE,
            BLOCK_D=block_d // 2,
        )

        out, window = qkv.new_empty(tokens, heads * dim), layer.window or NO_WINDOW
        spans = triton.cdiv(max_blocks * page, self.span)
        size = tokens * heads * spans * (dim + 2)
        share = (
            tokens * kv_heads <= self.few_programs and spans > 1 and size * 4 <= MOST_PARTS_BYTES
        )
        parts = qkv.new_empty(size, dtype=torch.float32) if share else None
        row_bytes = block_d * max(qkv.itemsize, cache.blocks.itemsize)
        attention.attend[tokens, kv_heads, min(spans, SHARERS) if share else 1](
            *(qkv, cache.blocks, out, parts, *places, tokens, max_blocks, spans, window),
            layer.scale * math.log2(math.e),
            **shape,
            SPAN=self.span,
            BLOCK_M=max(64 if row_bytes <= 256 else 32, triton.next_power_of_2(heads // kv_heads)),
            BLOCK_N=min(64, self.span, max(16, 16384 // row_bytes)),
            BLOCK_D=block_d,
            num_stages=2,
        )
        if share:
            attention.gather_spans[tokens, triton.cdiv(heads, HEADS_AT_ONCE)](
                *(parts, out, batch.positions, spans, window),
                HEADS=heads,
                DIM=dim,
                SPAN=self.span,
                BLOCK_H=HEADS_AT_ONCE,
                BLOCK_D=block_d,
            )
        return out

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        count, vocab = logits.shape
        out = logits.new_empty(count, dtype=torch.int32)
        options = table.temperature, table.top_p, table.min_p, table.top_k, table.seed
        sample.sample[count,](
            *(logits, torch.empty_like(logits), rows, positions, *options, out, vocab),
            BLOCK=min(8192, triton.next_power_of_2(vocab)),
            num_warps=16,
        )
        return out

    def padded(self, count: int) -> int:
        return graphs.bucket(count)

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        return graphs.Graphs(forward, batch)
