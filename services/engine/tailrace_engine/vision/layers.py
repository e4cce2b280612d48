"""A tower's products and attention, computed in pieces between which it can pause.

On a CPU they run on the back end's kernels, whose bits do not depend on the number of threads.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from tailrace_engine.vision.pace import spend
from tailrace_kernels.ops import Batch, Ops, PagedCache
from tailrace_kernels.params import Attention, Norm
from tailrace_kernels.quantized_weight import UniformWeight, restore

IMPLEMENTATION = "tailrace_vision"
BLOCK_SIZE = 16
# By the type of device: a piece has so many rows of a product, or pairs of a query and a key.
ROWS_AT_ONCE = {"cpu": 1024, "cuda": 16384}
PAIRS_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 28}

tower_ops: ContextVar[Ops[Any]] = ContextVar("tower_ops")


def uses_back_end(ops: Ops[Any]) -> bool:
    """Otherwise the tower runs on torch's own kernels."""
    return ops.device.type == "cpu"


class PacedLinear(nn.Module):
    """Takes the place of an `nn.Linear`, and with `has_gelu` of the activation after it too."""

    def __init__(
        self,
        ops: Ops[Any],
        weight: UniformWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        has_gelu: bool,
    ) -> None:
        """`dtype` is that of the activations."""
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype, device=ops.device)  # some towers ask its type
        self._product: Callable[[Tensor], Tensor]
        if uses_back_end(ops):
            packed = ops.pack(weight, bias, "gelu" if has_gelu else "none")
            self._product = partial(ops.linear, weight=packed)
        else:
            matrix = restore(weight).to(self.weight)
            bias = None if bias is None else bias.to(self.weight)
            self._product = partial(torch_product, weight=matrix, bias=bias, has_gelu=has_gelu)

    def forward(self, x: Tensor) -> Tensor:
        return by_rows(self._multiply, x)

    def _multiply(self, rows: Tensor) -> Tensor:
        out = self._product(rows)
        spend(out.numel() * rows.shape[1])
        return out


def torch_product(x: Tensor, weight: Tensor, bias: Tensor | None, *, has_gelu: bool) -> Tensor:
    out = functional.linear(x, weight, bias)
    return functional.gelu(out, approximate="tanh") if has_gelu else out


class BackEndLayerNorm(nn.Module):
    """Takes the place of an `nn.LayerNorm` on a CPU, where torch has only one thread."""

    def __init__(self, ops: Ops[Any], original: nn.LayerNorm) -> None:
        super().__init__()
        self.weight = original.weight.data
        self._norm = partial(ops.norm, norm=Norm(self.weight, original.eps, original.bias.data))

    def forward(self, x: Tensor) -> Tensor:
        return by_rows(self._norm, x)


def by_rows(compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out = in_pieces(lambda piece: compute(rows[piece]), len(rows), ROWS_AT_ONCE[x.device.type])
    return out.view(*x.shape[:-1], -1)


def in_pieces(compute: Callable[[slice], Tensor], count: int, size: int) -> Tensor:
    first = compute(slice(0, size))
    if count <= size:
        return first
    out = first.new_empty(count, *first.shape[1:])
    out[:size] = first
    for start in range(size, count, size):
        piece = slice(start, start + size)
        out[piece] = compute(piece)
    return out


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION, attention)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Every patch sees every other, since a tower gets one image at a time and no padding.

    The inputs are [1, heads, patches, dim], and the result is [1, patches, heads, dim].
    """
    assert attention_mask is None
    assert len(query) == 1
    _, num_heads, num_patches, head_dim = query.shape
    layer = Attention(
        num_heads=num_heads,
        num_kv_heads=key.shape[1],
        head_dim=head_dim,
        scale=head_dim**-0.5 if scaling is None else scaling,
        image_attention="ahead",
    )
    prepare = on_back_end if uses_back_end(tower_ops.get()) else on_torch
    attend = prepare(query, key, value, layer)

    def attend_piece(piece: slice) -> Tensor:
        out = attend(piece)
        spend(2 * out.numel() * num_patches)
        return out

    num_queries = max(1, PAIRS_AT_ONCE[query.device.type] // num_patches)
    return in_pieces(attend_piece, num_patches, num_queries).view(1, -1, num_heads, head_dim), None


def on_torch(q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Callable[[slice], Tensor]:
    def attend(piece: slice) -> Tensor:
        out = functional.scaled_dot_product_attention(
            q[:, :, piece], k, v, scale=layer.scale, enable_gqa=layer.num_kv_heads < layer.num_heads
        )
        return by_patch(out)

    return attend


def on_back_end(q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Callable[[slice], Tensor]:
    """The patches are one request, in a cache of their own."""
    ops = tower_ops.get()
    queries = by_patch(q)
    count = len(queries)
    num_blocks = -(-count // BLOCK_SIZE)
    block_shape = ops.kv_block_shape(layer.num_kv_heads, layer.head_dim, BLOCK_SIZE)
    block_table = torch.arange(num_blocks, dtype=torch.int32)
    cache = PagedCache(q.new_zeros(num_blocks, *block_shape), block_table[None])
    positions = torch.arange(count, dtype=torch.int32)
    zeros = torch.zeros_like(positions)
    num_ahead = positions.flip(0)
    whole = Batch(token_ids=zeros, positions=positions, rows=zeros, num_ahead=num_ahead)
    with ops.skip_unneeded(zeros):  # it only fills the cache
        ops.attention(queries, by_patch(k), by_patch(v), layer, cache, whole)

    def attend(piece: slice) -> Tensor:
        batch = replace(
            whole.first(len(positions[piece])),
            positions=positions[piece],
            num_ahead=num_ahead[piece],
        )
        return ops.attention(queries[piece], None, None, layer, cache, batch)

    return attend


def by_patch(heads: Tensor) -> Tensor:
    """Turn [1, heads, patches, dim] into a matrix with a row for each patch."""
    return heads[0].transpose(0, 1).flatten(1).contiguous()
