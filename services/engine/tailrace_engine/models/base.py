"""What the rest of the engine knows of a model."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from tailrace_engine.kv_cache.spec import CacheSpec
from tailrace_engine.layers.mtp import MtpHead
from tailrace_engine.layers.shard import Shard
from tailrace_kernels.ops import Batch, Ops


class Model(Protocol):
    @property
    def ops(self) -> Ops[Any]: ...

    @property
    def shard(self) -> Shard: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def cache_specs(self) -> Sequence[CacheSpec]:
        """One for each cache that `forward` takes, in the same order."""

    @property
    def mtp_head(self) -> MtpHead | None:
        """None unless it was loaded for speculation. Its cache is then the last of the model's."""

    @property
    def can_capture(self) -> bool:
        """Whether `forward` touches tensors only through `ops`, so that a pass can be replayed."""

    def forward(self, batch: Batch, caches: Sequence[Any]) -> Tensor:
        """Return each token's last hidden state. A cache is a `PagedCache` or a state tensor."""

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits over the whole vocabulary, on every rank."""

    def set_adapter(self, number: int, source: str | None) -> None:
        """Load an adapter, or with no `source` unload it. A captured pass is stale afterwards."""
