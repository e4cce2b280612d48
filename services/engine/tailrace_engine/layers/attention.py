"""Causal self-attention over the paged KV cache."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.linear import Linear, RowParallelLinear
from tailrace_kernels.ops import Attention, Batch, Ops, PagedCache


class Mixer(Protocol):
    """Any layer that lets a token see the earlier tokens of its request, through a cache."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor: ...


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
    def cache_spec(self) -> CacheSpec:
        return CacheSpec(
            num_kv_heads=self.params.num_kv_heads,
            head_dim=self.params.head_dim,
            sliding_window=self.params.sliding_window,
        )

    def __call__(self, qkv: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        return self.ops.attention(qkv, self.params, cache, batch)


@dataclass(frozen=True)
class SelfAttention:
    qkv_proj: Linear
    attention: PagedAttention
    o_proj: RowParallelLinear

    @property
    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec

    def __call__(self, x: Tensor, cache: PagedCache, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x, batch)
        # Every token's keys and values are needed, but only a wanted token's output.
        with self.attention.ops.skip_unneeded(batch.wanted):
            x = self.attention(qkv, cache, batch)
            return self.o_proj(x, batch)
