"""Causal self-attention over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from tailrace_engine.kv_cache.spec import AttentionSpec, CacheSpec
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_kernels.ops import Batch, Ops, PagedCache
from tailrace_kernels.params import Attention


class Mixer(Protocol):
    """Any layer that lets a token see the earlier tokens of its request, through a cache."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Tensor, cache: Any, batch: Batch, /) -> Tensor:
        """`cache` is a `PagedCache` or a tensor of states, as `cache_spec` asks."""


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    """The sizes of a whole attention layer, before it is split across ranks."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class PagedAttention:
    """Normalizes and rotates Q and K, writes K and V to the cache, and attends over the cache."""

    ops: Ops[Any]
    params: Attention  # counts only this rank's heads

    @property
    def cache_spec(self) -> AttentionSpec:
        return AttentionSpec(
            num_kv_heads=self.params.num_kv_heads,
            head_dim=self.params.head_dim,
            sliding_window=self.params.sliding_window,
            is_latent=self.params.latent_dim is not None,
        )

    @property
    def q_width(self) -> int:
        return self.params.num_heads * self.params.head_dim

    @property
    def kv_width(self) -> int:
        return self.params.num_kv_heads * self.params.head_dim

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        """Return views of Q, K and V in the output of a fused product."""
        return torch.split(qkv, [self.q_width, self.kv_width, self.kv_width], dim=1)

    def __call__(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, cache: PagedCache, batch: Batch
    ) -> Tensor:
        return self.ops.attention(q, k, v, self.params, cache, batch)


@dataclass(frozen=True)
class SelfAttention:
    qkv_proj: Linear
    attention: PagedAttention
    o_proj: RowParallelLinear

    @property
    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec

    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        q, k, v = self.attention.split(self.qkv_proj(x, batch))
        # Every token's keys and values are needed, but only a wanted token's output.
        with self.attention.ops.skip_unneeded(batch.wanted):
            x = self.attention(q, k, v, cache, batch)
            return self.o_proj(x, batch)
