"""The pre-norm decoder that every supported family is an instance of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from tailrace_kernels.ops import Attention, Batch, Norm, Ops, Packed


@dataclass(frozen=True)
class Layer(Generic[Packed]):
    attention_norm: Norm
    qkv: Packed
    attention: Attention
    output: Packed
    mlp_norm: Norm
    up: Packed  # with its activation, and its gate if it has one
    down: Packed


@dataclass(frozen=True)
class Decoder(Generic[Packed]):
    ops: Ops[Packed]
    vocab_size: int
    max_positions: int
    embedding: Packed
    layers: list[Layer[Packed]]
    final_norm: Norm
    head: Packed
    position_embedding: Packed | None = None

    def forward(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        ops = self.ops
        hidden = ops.embed(batch.token_ids, self.embedding)
        if self.position_embedding is not None:
            hidden = ops.embed(batch.positions, self.position_embedding, residual=hidden)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = ops.linear(ops.norm(hidden, layer.attention_norm), layer.qkv)
            x = ops.attention(x, layer.attention, cache, batch)
            hidden = ops.linear(x, layer.output, residual=hidden)
            x = ops.linear(ops.norm(hidden, layer.mlp_norm), layer.up)
            hidden = ops.linear(x, layer.down, residual=hidden)
        return ops.norm(hidden, self.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head)

    def kv_block_shapes(self, block_size: int) -> list[tuple[int, ...]]:
        return [self.ops.kv_block_shape(layer.attention, block_size) for layer in self.layers]
