"""A multi-token prediction head, as Qwen3-Next and Qwen3.5 have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tailrace_engine.layers.linear import Linear
from tailrace_engine.layers.norm import NormLayer
from tailrace_kernels.ops import Batch, Ops, PagedCache


@dataclass(frozen=True)
class MtpHead:
    """It shares the model's embedding and output head. Its cache is the model's last."""

    ops: Ops[Any]
    embed: Callable[[Tensor], Tensor]
    pre_fc_norm_embedding: NormLayer
    pre_fc_norm_hidden: NormLayer
    # `fc` reads the two norms' results side by side. These are its two halves.
    fc_embedding: Linear
    fc_hidden: Linear
    layer: Callable[[Tensor, None, PagedCache, Batch], tuple[Tensor, Tensor | None]]
    norm: NormLayer

    def __call__(self, hidden: Tensor, cache: Any, batch: Batch) -> Tensor:
        """Each token of `batch` is the one that follows its position's `hidden` state."""
        embedded = self.pre_fc_norm_embedding(self.embed(batch.token_ids))
        hidden = self.pre_fc_norm_hidden(hidden)
        residual = self.ops.add(self.fc_embedding(embedded, batch), self.fc_hidden(hidden, batch))
        residual, update = self.layer(residual, None, cache, batch)
        return self.norm(residual, add=update)
