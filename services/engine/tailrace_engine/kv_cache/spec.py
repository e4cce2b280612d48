"""What a layer keeps of a request's earlier tokens, on one rank."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values, which grow with each token and live in blocks."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None = None  # the tokens that a query sees, counting its own
    is_latent: bool = False  # if so, one vector is both the key and the value

    @property
    def values_per_token(self) -> int:
        return self.num_kv_heads * self.head_dim * (1 if self.is_latent else 2)


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state, which has a fixed size and is rewritten by each token."""

    size: int  # in float32 values


CacheSpec = AttentionSpec | StateSpec
