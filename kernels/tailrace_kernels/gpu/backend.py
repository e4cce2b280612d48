"""Launches the Triton kernels. Activations have the same dtype as the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu import experts, graphs, lora, matmul, mixers, rows, sample
from tailrace_kernels.lora import merge_updates, rows_and_adapters
from tailrace_kernels.ops import Batch, Ops, PagedCache, SamplingTable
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
    is_gated,
    unpack_activation,
)
from tailrace_kernels.quantize import GROUP, quantize

COLUMNS_PER_PROGRAM = 1024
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
    """In a stack, `weight`, `scales` and `bias` have one more dim, in front."""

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
        self.split_kv = mixers.SplitKV()

    def activation_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return weight_dtype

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

    def stack(self, weights: Sequence[Matrix]) -> Matrix:
        tensors: dict[str, Any] = {}
        for name in "weight", "scales", "bias":
            if getattr(weights[0], name) is not None:
                tensors[name] = torch.stack([getattr(each, name) for each in weights])
        return replace(weights[0], **tensors)

    def kv_block_shape(
        self, num_kv_heads: int, head_dim: int, block_size: int, *, is_latent: bool = False
    ) -> tuple[int, ...]:
        return 1 if is_latent else 2, num_kv_heads, block_size, head_dim

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        if table.bits:
            raise ValueError("a quantized matrix cannot be an embedding table")
        return table.weight.index_select(0, ids)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape)
        group_size = norm.group_size or x.shape[1]
        block = triton.next_power_of_2(group_size)
        rows.add_norm[len(x), x.shape[1] // group_size](
            x=x,
            add=add,
            weight=norm.weight,
            bias=norm.bias,
            out=out,
            x_stride=x.stride(0),
            group_size=group_size,
            eps=norm.eps,
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
        )
        return out

    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        return pointwise(GATE_FORMULAS[activation], x, gate)

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
        return pointwise("scaled_sum", x, add, factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return pointwise("soft_cap", x, None, cap)

    def linear(self, x: Tensor, weight: Matrix, batch: Batch | None = None) -> Tensor:
        x = x.to(weight.dtype)  # a router is float32 in any model
        if weight.bits or self._deterministic:
            out = self._matmul(x, weight)
        else:
            out = functional.linear(x, weight.weight, weight.bias)
        if weight.adapters:
            self._add_lora(x, weight.adapters, batch, out)
        return activate(out, weight.activation)

    def linear_per_head(self, x: Tensor, weights: Matrix) -> Tensor:
        return self._matmul(x, weights)

    def experts(
        self, x: Tensor, router_logits: Tensor, routing: Routing, up: Matrix, down: Matrix
    ) -> Tensor:
        ids, weights = route(router_logits, routing)
        sorted_ids, slots = ids.sort(stable=True)
        borders = torch.arange(len(up.weight) + 1, dtype=torch.int32, device=self.device)
        starts = torch.searchsorted(sorted_ids, borders, out_int32=True)
        hidden = activate(self._grouped_matmul(x, up, slots, starts), up.activation)
        results = self._grouped_matmul(hidden, down, slots, starts)
        width = results.shape[1]
        out = x.new_empty(len(x), width)
        experts.combine[len(x), triton.cdiv(width, COLUMNS_PER_PROGRAM)](
            results, weights, out, width, TOP_K=routing.top_k, BLOCK=COLUMNS_PER_PROGRAM
        )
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
        tokens = len(x)
        num_matrices = x.shape[1] // matrix.inputs
        arguments = self._matmul_arguments(x, matrix, typical_rows=tokens)
        out = x.new_empty(tokens, num_matrices * arguments["outputs"])
        token_blocks = triton.cdiv(tokens, arguments["BLOCK_M"])
        output_blocks = triton.cdiv(arguments["outputs"], arguments["BLOCK_N"])
        matmul.matmul[token_blocks, output_blocks, num_matrices](
            out=out, tokens=tokens, **arguments
        )
        return out

    def _grouped_matmul(self, x: Tensor, stack: Matrix, slots: Tensor, starts: Tensor) -> Tensor:
        num_experts = len(stack.weight)
        arguments = self._matmul_arguments(x, stack, typical_rows=len(slots) // num_experts)
        out = x.new_empty(len(slots), arguments["outputs"])
        # Each expert in use may leave one tile partly empty.
        max_tiles = len(slots) // arguments["BLOCK_M"] + min(num_experts, len(slots))
        experts.grouped_matmul[max_tiles, triton.cdiv(arguments["outputs"], arguments["BLOCK_N"])](
            out=out,
            slots=slots,
            starts=starts,
            EXPERTS=num_experts,
            SLOTS_PER_ROW=len(slots) // len(x),
            BLOCK_E=triton.next_power_of_2(num_experts),
            **arguments,
        )
        return out

    def _matmul_arguments(self, x: Tensor, matrix: Matrix, typical_rows: int) -> dict[str, Any]:
        # The tile's shape decides which instruction is used, so deterministic mode has one shape.
        use_small_tile = typical_rows <= 32 and not self._deterministic
        return {
            "x": x,
            "weight": matrix.weight,
            "scales": matrix.scales,
            "bias": matrix.bias,
            "outputs": matrix.weight.shape[-2],
            "inputs": matrix.inputs,
            "BITS": matrix.bits,
            "BLOCK_M": 16 if use_small_tile else 64,
            "BLOCK_N": 32 if use_small_tile else 64,
            "BLOCK_K": GROUP[matrix.bits] if matrix.bits else 128 // x.itemsize,
            "num_stages": 4,
        }

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Attention,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        q = mixers.write_cache(q, k, v, layer, cache, batch)
        return mixers.attend(q, layer, cache, batch, self.split_kv)

    def conv(self, x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
        return mixers.conv(x, layer, states, batch)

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
        return mixers.recurrence(q, k, v, dt, beta, layer, states, batch)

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


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    gated = is_gated(activation)
    width = x.shape[1] // 2 if gated else x.shape[1]
    name, alpha, limit = unpack_activation(activation)
    out = x.new_empty(len(x), width)
    rows.activate[len(x), triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        x, out, width, alpha, limit, NAME=name, GATED=int(gated), BLOCK=COLUMNS_PER_PROGRAM
    )
    return out


def pointwise(formula: str, x: Tensor, y: Tensor | None, constant: float = 0) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    rows.pointwise[tokens, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        x=x,
        y=y,
        out=out,
        x_stride=x.stride(0),
        y_stride=mixers.row_stride(y),
        width=width,
        constant=float(constant),
        FORMULA=formula,
        Y_STEP=int(y is not None and y.shape[1] > 1),
        BLOCK=COLUMNS_PER_PROGRAM,
    )
    return out


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return the expert and the weight of each slot; see experts.py."""
    tokens, num_experts = logits.shape
    routing.check(num_experts)
    ids = logits.new_empty(tokens * routing.top_k, dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    experts.route[tokens,](
        logits=logits,
        bias=routing.bias,
        scales=routing.scales,
        ids=ids,
        weights=weights,
        EXPERTS=num_experts,
        TOP_K=routing.top_k,
        GROUPS=routing.num_groups,
        TOP_GROUPS=routing.top_groups,
        SIGMOID=routing.scoring == "sigmoid",
        RENORMALIZES=routing.renormalizes,
        BLOCK_E=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    return ids, weights
