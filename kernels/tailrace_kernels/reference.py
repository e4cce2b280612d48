"""The back end in plain torch. It is slow and simple, and the others are tested against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.lora import check_update, rows_and_adapters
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
from tailrace_kernels.quantize import quantize

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    bias: Tensor | None
    activation: Activation
    updates: Sequence[LoraUpdate] = ()


class ReferenceOps(Ops[Matrix]):
    description = "torch reference"
    kv_dtypes = (*Ops.kv_dtypes, torch.float8_e4m3fn)

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Matrix:
        if bits:
            weight = quantize(weight, bits).restore(weight.shape[1])
        return Matrix(weight.float(), None if bias is None else bias.float(), activation)

    def pack_lora(self, weight: Matrix, updates: Sequence[LoraUpdate]) -> Matrix:
        for update in updates:
            check_update(update, *weight.weight.shape)
        return replace(weight, updates=tuple(updates))

    def kv_block_shape(self, num_kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        return block_size, 2, num_kv_heads, head_dim

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table.weight[ids]

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        if norm.bias is None:
            return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)

    def linear(self, x: Tensor, weight: Matrix, batch: Batch | None = None) -> Tensor:
        out = functional.linear(x, weight.weight, weight.bias)
        for update in weight.updates:
            rows, adapter_of_row = rows_and_adapters(batch)
            is_own = adapter_of_row[rows] == update.adapter
            changed = slice(update.first_output, update.first_output + len(update.b))
            out[is_own, changed] += x[is_own] @ update.a.float().T @ update.b.float().T
        if weight.activation == "gelu":
            return functional.gelu(out, approximate="tanh")
        if weight.activation == "swiglu":
            gate, up = out.chunk(2, dim=-1)
            return functional.silu(gate) * up
        return out

    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        heads = qkv.view(len(qkv), -1, layer.head_dim)
        q, k, v = heads.split([layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], dim=1)
        if layer.q_norm:
            q = self.norm(q, layer.q_norm)
        if layer.k_norm:
            k = self.norm(k, layer.k_norm)
        if layer.rope is not None:
            q = rotate(q, layer.rope[batch.positions])
            k = rotate(k, layer.rope[batch.positions])

        block_size = cache.blocks.shape[1]
        limit = torch.finfo(cache.blocks.dtype).max
        blocks = cache.block_tables[batch.rows, batch.positions // block_size]
        entries = torch.stack([k, v], dim=1).clamp(-limit, limit).to(cache.blocks.dtype)
        cache.blocks[blocks, batch.positions % block_size] = entries

        rows, counts = batch.rows.unique_consecutive(return_counts=True)
        sizes = counts.tolist()
        requests = zip(rows, q.split(sizes), batch.positions.split(sizes), strict=True)
        outputs = []
        for row, queries, positions in requests:
            outputs.append(attend(queries, positions, cache.blocks, cache.block_tables[row], layer))
        return torch.cat(outputs).flatten(1)

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        tokens = []
        for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
            tokens.append(draw(scores, table, row, position))
        return torch.stack(tokens).int()


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def attend(
    q: Tensor, positions: Tensor, blocks: Tensor, block_table: Tensor, layer: Attention
) -> Tensor:
    """Return the attention of one request's queries over its cached keys and values."""
    block_size = blocks.shape[1]
    past = torch.arange(int(positions[-1]) + 1)
    entries = blocks[block_table[past // block_size], past % block_size].float()
    k, v = entries.permute(1, 2, 0, 3)  # each is [KV head, position, dim]
    age = positions[:, None] - past
    visible = (age >= 0) & (age < (layer.sliding_window or len(past)))
    out = functional.scaled_dot_product_attention(
        q.transpose(0, 1), k, v, visible, scale=layer.scale, enable_gqa=True
    )
    return out.transpose(0, 1)


def draw(logits: Tensor, table: SamplingTable, row: int, position: int) -> Tensor:
    if table.temperature[row] == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / table.temperature[row]).exp().double()
    weights[weights < table.min_p[row]] = 0
    top_k = int(table.top_k[row])
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if table.top_p[row] < 1:
        ranked = weights.sort(descending=True).values
        enough = ranked.cumsum(0) >= table.top_p[row] * ranked.sum()
        weights[weights < ranked[enough][0]] = 0
    # The largest weight / Exp(1) noise is a draw in proportion to the weights.
    return (weights / exponential_noise(int(table.seed[row]), position, len(weights))).argmax()


def exponential_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Return one Exp(1) draw for each token id. Every back end computes these same numbers."""
    step = GOLDEN * np.array([position + 1], np.uint64)
    key = mix(mix(np.array([seed % 2**64], np.uint64)) + step)
    bits = mix(key + GOLDEN * np.arange(1, vocab_size + 1, dtype=np.uint64))
    return torch.from_numpy(-np.log1p(-((bits >> 12) + 0.5) * 2.0**-52))


def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
