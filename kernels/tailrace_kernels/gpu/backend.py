"""Launches the Triton kernels. Activations have the same dtype as the weights."""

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

SPAN = 512  # the positions in a span; see attention.py
MAX_KV_SPLITS = 16
# Split-KV is used when attention would have at most this many programs without it, which is about
# one for each multiprocessor, and when its partial results fit in MAX_PARTS_BYTES.
SPLIT_KV_THRESHOLD = 128
MAX_PARTS_BYTES = 128 << 20
NO_WINDOW = 2**30
HEADS_PER_PROGRAM = 8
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
    bits: int  # 0 unless it is quantized
    inputs: int
    dtype: torch.dtype  # before any quantization
    adapters: Adapters | None = None


class TritonOps(Ops[Matrix]):
    """The GPU back end. With a CPU device it runs only under TRITON_INTERPRET=1.

    With `deterministic`, a token's bits do not depend on its batch.
    """

    kv_dtypes = (*Ops.kv_dtypes, torch.float8_e4m3fn)

    def __init__(self, device: torch.device, *, deterministic: bool = False) -> None:
        self.device = device
        self._deterministic = deterministic
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreted"
        mode = ", deterministic" if deterministic else ""
        self.description = f"Triton kernels ({place}{mode})"
        # Tests shrink these, to reach split-KV with short sequences.
        self.span = SPAN
        self.split_kv_threshold = SPLIT_KV_THRESHOLD

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Matrix:
        weight = weight.to(self.device).contiguous()
        scales = None
        bias = None if bias is None else bias.to(weight).contiguous()
        inputs = weight.shape[1]
        dtype = weight.dtype
        if bits:
            values, scales = quantize(weight, bits)
            weight = values.flatten(1)
            scales = scales.T.contiguous()
            if bits == 4:
                weight = (weight[:, ::2] & 15) | (weight[:, 1::2] << 4)
        return Matrix(
            weight=weight,
            scales=scales,
            bias=bias,
            activation=activation,
            bits=bits or 0,
            inputs=inputs,
            dtype=dtype,
        )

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

    def kv_block_shape(self, num_kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        return 2, num_kv_heads, block_size, head_dim

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        if table.bits:
            raise ValueError("a quantized matrix cannot be an embedding table")
        return table.weight.index_select(0, ids)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        block = triton.next_power_of_2(x.shape[1])
        rows.add_norm[len(x),](
            x=x,
            add=add,
            weight=norm.weight,
            bias=norm.bias,
            out=out,
            width=x.shape[1],
            eps=norm.eps,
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

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        tokens, inputs = x.shape
        outputs = len(matrix.weight)
        out = x.new_empty(tokens, outputs)
        # The tile's shape decides which instruction is used, so deterministic mode has one shape.
        use_small_tile = tokens <= 32 and not self._deterministic
        block_m = 16 if use_small_tile else 64
        block_n = 32 if use_small_tile else 64
        matmul.matmul[triton.cdiv(tokens, block_m), triton.cdiv(outputs, block_n)](
            x=x,
            weight=matrix.weight,
            scales=matrix.scales,
            bias=matrix.bias,
            out=out,
            tokens=tokens,
            outputs=outputs,
            inputs=inputs,
            BITS=matrix.bits,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=GROUP[matrix.bits] if matrix.bits else 128 // x.itemsize,
            num_stages=4,
        )
        return out

    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        # The arguments that `rope_and_cache` and `attend` both take.
        common = {
            "qkv": qkv,
            "cache": cache.blocks,
            "positions": batch.positions,
            "rows": batch.rows,
            "block_tables": cache.block_tables,
            "max_blocks": cache.block_tables.shape[1],
            "HEADS": layer.num_heads,
            "KV_HEADS": layer.num_kv_heads,
            "DIM": layer.head_dim,
            "BLOCK_SIZE": cache.blocks.shape[3],
        }
        tokens = len(qkv)
        block_d = max(16, triton.next_power_of_2(layer.head_dim))
        q_norm, k_norm, eps = layer.qk_norms()
        all_heads = layer.num_heads + 2 * layer.num_kv_heads
        rows.rope_and_cache[tokens, triton.cdiv(all_heads, HEADS_PER_PROGRAM)](
            rope=layer.rope,
            q_norm=q_norm,
            k_norm=k_norm,
            eps=eps,
            CACHE_MAX=torch.finfo(cache.blocks.dtype).max,
            BLOCK_H=HEADS_PER_PROGRAM,
            BLOCK_D=block_d // 2,
            **common,
        )

        out = qkv.new_empty(tokens, layer.num_heads * layer.head_dim)
        window = layer.sliding_window or NO_WINDOW
        max_positions = cache.block_tables.shape[1] * cache.blocks.shape[3]
        max_spans = triton.cdiv(max_positions, self.span)
        parts = self._split_kv_buffer(tokens, layer, max_spans)
        kv_splits = 1 if parts is None else min(max_spans, MAX_KV_SPLITS)
        # Wide heads get smaller tiles, so that a program fits in shared memory.
        head_bytes = block_d * max(qkv.itemsize, cache.blocks.itemsize)
        group = layer.num_heads // layer.num_kv_heads
        attention.attend[tokens, layer.num_kv_heads, kv_splits](
            out=out,
            parts=parts,
            tokens=tokens,
            max_spans=max_spans,
            window=window,
            scale=layer.scale * math.log2(math.e),
            SPAN=self.span,
            BLOCK_M=max(64 if head_bytes <= 256 else 32, triton.next_power_of_2(group)),
            BLOCK_N=min(64, self.span, max(16, 16384 // head_bytes)),
            BLOCK_D=block_d,
            num_stages=2,
            **common,
        )
        if parts is not None:
            attention.merge_spans[tokens, triton.cdiv(layer.num_heads, HEADS_PER_PROGRAM)](
                parts=parts,
                out=out,
                positions=batch.positions,
                max_spans=max_spans,
                window=window,
                HEADS=layer.num_heads,
                DIM=layer.head_dim,
                SPAN=self.span,
                BLOCK_H=HEADS_PER_PROGRAM,
                BLOCK_D=block_d,
            )
        return out

    def _split_kv_buffer(self, tokens: int, layer: Attention, max_spans: int) -> Tensor | None:
        """Return a buffer for the spans' partial results, or None if split-KV does not pay."""
        size = tokens * layer.num_heads * max_spans * (layer.head_dim + 2)
        has_few_programs = tokens * layer.num_kv_heads <= self.split_kv_threshold
        if has_few_programs and max_spans > 1 and size * 4 <= MAX_PARTS_BYTES:
            return torch.empty(size, dtype=torch.float32, device=self.device)
        return None

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        count, vocab_size = logits.shape
        out = logits.new_empty(count, dtype=torch.int32)
        sample.sample[count,](
            logits=logits,
            weights=torch.empty_like(logits),
            rows=rows,
            positions=positions,
            temperatures=table.temperature,
            top_ps=table.top_p,
            min_ps=table.min_p,
            top_ks=table.top_k,
            seeds=table.seed,
            out=out,
            vocab_size=vocab_size,
            BLOCK=min(8192, triton.next_power_of_2(vocab_size)),
            num_warps=16,
        )
        return out

    def padded(self, count: int) -> int:
        return graphs.bucket(count)

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        return graphs.Graphs(forward, batch)
