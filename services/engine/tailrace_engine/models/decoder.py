"""The pre-norm decoder that every supported family is an instance of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor, distributed

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.shard import Shard
from tailrace_kernels.ops import Attention, Batch, Norm, Ops, Packed, PagedCache


@dataclass(frozen=True)
class Projection(Generic[Packed]):
    """A matrix and its LoRA updates: W x + B A x is [W B] times [x, A x].

    `low` stacks every adapter's A. A token keeps only its own adapter's part of that product, so
    one batch mixes adapters, and the base model's tokens add exact zeros.
    """

    weight: Packed
    low: Packed | None = None
    owners: Tensor | None = None  # the adapter of each of `low`'s outputs

    def __call__(self, ops: Ops[Packed], x: Tensor, batch: Batch) -> Tensor:
        if self.low is not None and self.owners is not None:
            x = ops.append_owned(x, ops.linear(x, self.low), self.owners, batch)
        return ops.linear(x, self.weight)


@dataclass(frozen=True)
class Layer(Generic[Packed]):
    attention_norm: Norm
    qkv: Projection[Packed]
    attention: Attention
    output: Projection[Packed]
    mlp_norm: Norm
    up: Projection[Packed]  # with its activation, and its gate if it has one
    down: Projection[Packed]


@dataclass(frozen=True)
class Decoder(Generic[Packed]):
    ops: Ops[Packed]
    shard: Shard
    vocab_size: int
    max_positions: int
    layers: list[Layer[Packed]]
    final_norm: Norm
    embedding: Packed
    head: Packed
    position_embedding: Packed | None = None

    def forward(self, batch: Batch, caches: Sequence[PagedCache]) -> Tensor:
        ops, hidden, update = self.ops, self._embed(batch.token_ids), None
        if self.position_embedding is not None:
            update = ops.embed(batch.positions, self.position_embedding)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.qkv(ops, ops.norm(hidden, layer.attention_norm, update), batch)
            # Of the last layer, most of a prompt needs only its keys and values.
            with ops.skip_unneeded(batch.wanted if layer is self.layers[-1] else None):
                x = ops.attention(x, layer.attention, cache, batch)
                update = self._summed(layer.output(ops, x, batch))
                x = layer.up(ops, ops.norm(hidden, layer.mlp_norm, update), batch)
                update = self._summed(layer.down(ops, x, batch))
        return ops.norm(hidden, self.final_norm, update)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, self.head)
        return (
            self.shard.gather(logits, self.vocab_size) if self.shard.size > 1 else logits
        ).float()

    @property
    def cache_specs(self) -> list[CacheSpec]:
        attentions = (layer.attention for layer in self.layers)
        return [CacheSpec(each.kv_heads, each.head_dim, each.window) for each in attentions]

    def _embed(self, ids: Tensor) -> Tensor:
        if self.shard.size == 1:
            return self.ops.embed(ids, self.embedding)
        own = self.shard.part(self.vocab_size)

        def localise(local: Tensor, ids: Tensor) -> None:
            local.copy_((ids - own.start).where((ids >= own.start) & (ids < own.stop), len(own)))

        self.ops.host_callback(localise, local := torch.zeros_like(ids), ids)
        return self._summed(self.ops.embed(local, self.embedding))

    def _summed(self, x: Tensor) -> Tensor:
        if self.shard.size > 1:
            self.ops.host_callback(distributed.all_reduce, x)
        return x
