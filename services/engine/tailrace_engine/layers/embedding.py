"""Embedding tables, and the output head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.layers.shard import Shard
from tailrace_kernels.ops import Batch, Ops


@dataclass(frozen=True)
class Embedding:
    """A table that every rank holds whole."""

    ops: Ops[Any]
    table: Any  # packed

    def __call__(self, ids: Tensor) -> Tensor:
        return self.ops.embed(ids, self.table)


@dataclass(frozen=True)
class VocabParallelEmbedding:
    """A table of tokens whose rows are split across ranks.

    With several ranks, a row of zeros follows each rank's own rows. A rank reads that row for the
    other ranks' tokens, so the sum over all ranks is each token's true row.
    """

    ops: Ops[Any]
    table: Any  # packed
    shard: Shard
    vocab_size: int

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self.shard.size == 1:
            return self.ops.embed(token_ids, self.table)
        rows = torch.zeros_like(token_ids)
        self.ops.host_callback(self._find_rows, rows, token_ids)
        embedded = self.ops.embed(rows, self.table)
        self.shard.all_reduce(self.ops, embedded)
        return embedded

    def _find_rows(self, rows: Tensor, token_ids: Tensor) -> None:
        own = self.shard.part(self.vocab_size)
        is_own = (token_ids >= own.start) & (token_ids < own.stop)
        rows.copy_(torch.where(is_own, token_ids - own.start, len(own)))


def overlay_images(ops: Ops[Any], embedded: Tensor, batch: Batch) -> Tensor:
    """Put the first of an image's features in place of its tokens' embeddings."""
    if batch.is_text is None or batch.image_features is None:
        return embedded
    of_text = ops.gate(embedded, batch.is_text, "none")
    return ops.add(of_text, batch.image_features[:, : embedded.shape[1]])


@dataclass(frozen=True)
class LMHead:
    """The output head. Each rank computes the logits of its own part of the vocabulary."""

    ops: Ops[Any]
    weight: Any  # packed
    shard: Shard
    vocab_size: int

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return float32 logits over the whole vocabulary, on every rank."""
        logits = self.ops.linear(hidden, self.weight)
        return self.shard.all_gather(logits, self.vocab_size).float()
