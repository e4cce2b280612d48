"""The reference's ops. The longer ones have files of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.lora import check_update, rows_and_adapters
from tailrace_kernels.ops import Batch, Ops, PagedCache, SamplingTable
from tailrace_kernels.params import (
    Activation,
    Attention,
    Conv,
    GateActivation,
    LoraUpdate,
    Norm,
    Recurrence,
    Routing,
)
from tailrace_kernels.quantized_weight import Weight, restore
from tailrace_kernels.reference import attention, recurrent
from tailrace_kernels.reference.routing import route
from tailrace_kernels.reference.sample import draw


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
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Matrix:
        return Matrix(restore(weight), None if bias is None else bias.float(), activation)

    def pack_lora(self, weight: Matrix, updates: Sequence[LoraUpdate]) -> Matrix:
        for update in updates:
            check_update(update, *weight.weight.shape)
        return replace(weight, updates=tuple(updates))

    def stack(self, weights: Sequence[Matrix]) -> list[Matrix]:
        return list(weights)

    def kv_block_shape(
        self, num_kv_heads: int, head_dim: int, block_size: int, *, is_latent: bool = False
    ) -> tuple[int, ...]:
        return block_size, 1 if is_latent else 2, num_kv_heads, head_dim

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return table.weight[ids]

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        groups = x.unflatten(1, (-1, norm.group_size or x.shape[1]))
        if norm.bias is None:
            return (
                functional.rms_norm(groups, groups.shape[2:], eps=norm.eps).flatten(1) * norm.weight
            )
        normalized = functional.layer_norm(groups, groups.shape[2:], eps=norm.eps)
        return normalized.flatten(1) * norm.weight + norm.bias

    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        if activation == "sigmoid":
            return x * gate.sigmoid()
        if activation == "silu":
            return x * functional.silu(gate)
        return x * gate

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
        return x * factor if add is None else (x + add) * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def linear(self, x: Tensor, weight: Matrix, batch: Batch | None = None) -> Tensor:
        out = functional.linear(x, weight.weight, weight.bias)
        for update in weight.updates:
            rows, adapter_of_row = rows_and_adapters(batch)
            is_own = adapter_of_row[rows] == update.adapter
            changed = slice(update.first_output, update.first_output + len(update.b))
            out[is_own, changed] += x[is_own] @ update.a.float().T @ update.b.float().T
        return activate(out, weight.activation)

    def linear_per_head(self, x: Tensor, weights: list[Matrix]) -> Tensor:
        heads = zip(x.chunk(len(weights), dim=1), weights, strict=True)
        return torch.cat([self.linear(head, weight) for head, weight in heads], dim=1)

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        routing: Routing,
        up: list[Matrix],
        down: list[Matrix],
    ) -> Tensor:
        ids, weights = route(router_logits, routing)
        results = x.new_empty(*ids.shape, len(down[0].weight))
        for expert in set(ids.flatten().tolist()):
            tokens, choices = torch.where(ids == expert)
            hidden = self.linear(x[tokens], up[expert])
            results[tokens, choices] = self.linear(hidden, down[expert])
        return (results * weights[..., None]).sum(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Attention,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        if k is not None:
            attention.write_cache(k, v, layer, cache, batch)
        return attention.attend(q, layer, cache, batch)

    def conv(self, x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
        return recurrent.conv(x, layer, states, batch)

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
        return recurrent.recurrence(q, k, v, dt, beta, layer, states, batch)

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        tokens = []
        for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
            tokens.append(draw(scores, table, row, position))
        return torch.stack(tokens).int()


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    if activation == "gelu":
        return functional.gelu(x, approximate="tanh")
    if activation == "relu2":
        return x.relu().square()
    gate, up = x.chunk(2, dim=-1)
    if activation == "swiglu":
        return functional.silu(gate) * up
    if activation == "geglu":
        return activate(gate, "gelu") * up
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
