"""What a layer keeps in the KV cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    """One layer's cache, on one rank."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None = None  # the tokens that a query sees, counting its own
