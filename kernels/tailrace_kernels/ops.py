"""The interface between a model and the hardware."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
    rows: Tensor  # [tokens]: the row of the block tables that the token's request owns
    adapters: Tensor | None = None  # [max_num_seqs]: each row's LoRA adapter, or 0
    wanted: Tensor | None = None  # [tokens]: 0 if nothing will read the token's result

    def first(self, count: int) -> "Batch":
        tokens = self.token_ids[:count], self.positions[:count], self.rows[:count]
        wanted = None if self.wanted is None else self.wanted[:count]
        return Batch(*tokens, self.adapters, wanted)


@dataclass(frozen=True)
class PagedCache:
    """One layer's keys and values. Layers may share either tensor, but never both."""

    blocks: Tensor  # [blocks, *kv_block_shape]
    # int32 [rows, max blocks]. An entry that lies wholly behind a layer's window may name any block
    # whose values are finite.
    block_tables: Tensor


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, an RMSNorm if not."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class LoraUpdate:
    """One adapter's change to a matrix: the rows from `first_output` on gain `b @ a`.

    In a fused matrix, such as QKV or gate and up, each part that an adapter changes has its own
    update. With tensor parallelism, pass the columns of `a` and the rows of `b` that a rank keeps.
    """

    adapter: int  # the number that `Batch.adapters` uses, from 1
    a: Tensor  # [rank, inputs]
    b: Tensor  # [changed rows, rank], already multiplied by the adapter's scaling
    first_output: int = 0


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
    device = torch.device("cpu")
    kv_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)

    @abstractmethod
    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "none",
        bits: int | None = None,
    ) -> Packed:
        """Prepare an [outputs, inputs] matrix. For swiglu it is the gate's rows, then up's.

        With `bits` it is quantized, and is then of no use to `embed`.
        """

    @abstractmethod
    def pack_lora(self, weight: Packed, updates: Sequence[LoraUpdate]) -> Packed:
        """Return `weight`, which may be quantized, with the LoRA adapters that `linear` will add.

        `updates` holds every adapter's updates of this matrix, in any float type, and may be empty.
        """

    @abstractmethod
    def kv_block_shape(self, kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        """The shape of one block. A layer's cache is a tensor of such blocks."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Packed) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """`add` is first added to `x`, in place."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed, batch: Batch | None = None) -> Tensor:
        """Return activation(x @ weight.T + bias + the LoRA update of each token's own adapter).

        `batch` is needed only if `pack_lora` gave the weight adapters. A token does the work of its
        own adapter only, and a token with none gets the same bits as from the weight alone.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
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

    def host_callback(self, change: Callable[..., object], *tensors: Tensor) -> None:
        """Run torch code that changes tensors in place. Each must have a row for each token."""
        change(*tensors)

    def skip_unneeded(self, wanted: Tensor | None) -> AbstractContextManager[None]:
        """Within it, results may be anything for tokens whose `wanted` is 0. K and V stay right."""
        return nullcontext()

    def padded(self, count: int) -> int:
        """The size that a captured batch of `count` tokens must be filled up to."""
        return count

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        """Return a function that runs `forward` on the first n tokens that `batch` holds by then.

        `forward` may touch tensors only through these ops. A result lasts until the next call.
        """
        return lambda count: forward(batch.first(count))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
