"""The interface between a model and the hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

Activation = Literal["none", "gelu", "swiglu"]
Packed = TypeVar("Packed")


@dataclass(frozen=True)
class Batch:
    """A step's tokens, unpadded, in int32. A request's tokens are adjacent and in order."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: the row of `block_tables` that the token's request owns
    block_tables: Tensor  # [max_num_seqs, max blocks]

    def first(self, count: int) -> "Batch":
        return Batch(
            self.token_ids[:count], self.positions[:count], self.rows[:count], self.block_tables
        )


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, an RMSNorm if not."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    """One layer's attention. Tensors are float32."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    rope: Tensor | None = None  # [positions, head_dim]: the cosines, then the sines
    q_norm: Norm | None = None
    k_norm: Norm | None = None


@dataclass(frozen=True)
class SamplingTable:
    """Each running request's way of drawing a token, indexed by its row."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32; 0 is off
    seed: Tensor  # int64


class Ops(ABC, Generic[Packed]):
    """A back end. It owns the form of a packed weight and the layout inside a KV block."""

    description: str

    @abstractmethod
    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Packed:
        """Prepare an [outputs, inputs] matrix. For swiglu it is the gate's rows, then up's."""

    @abstractmethod
    def kv_block_shape(self, layer: Attention, block_size: int) -> tuple[int, ...]:
        """The shape of one block. A layer's cache is a tensor of such blocks."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Packed, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias) + residual."""

    @abstractmethod
    def attention(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Norm and rotate, write the whole batch's K and V to `cache`, then attend from it.

        May overwrite `qkv`.
        """

    @abstractmethod
    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        """Draw an int32 token for each row of logits, after min-p, top-k and top-p in that order.

        Tokens that tie at a cut-off are all kept. The noise is a pure function of the seed, the
        position and the token id.
        """

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        """Return a function that runs `forward` on the first n tokens that `batch` holds by then.

        `forward` may touch tensors only through these ops. A result lasts until the next call.
        """
        return lambda count: forward(batch.first(count))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
