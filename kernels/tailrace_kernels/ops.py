"""The interface between a model and the hardware.

Activations are matrices with a row for each token. Each running request owns one row of the block
tables, of the sampling table and of `Batch.adapters`; that number is "the request's row".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

Activation = Literal["none", "gelu", "swiglu"]  # gelu is the tanh approximation
Packed = TypeVar("Packed")  # a back end's own form of a matrix


@dataclass(frozen=True)
class Batch:
    """One step's tokens, as flat int32 tensors. A request's tokens are adjacent and in order."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: the row of the token's request
    adapters: Tensor | None = None  # [rows]: the number of the request's LoRA adapter, or 0
    wanted: Tensor | None = None  # [tokens]: 0 if nothing will read the token's hidden state

    def first(self, count: int) -> "Batch":
        """Return a view of the first `count` tokens."""
        return Batch(
            token_ids=self.token_ids[:count],
            positions=self.positions[:count],
            rows=self.rows[:count],
            adapters=self.adapters,
            wanted=None if self.wanted is None else self.wanted[:count],
        )


@dataclass(frozen=True)
class PagedCache:
    """One layer's keys and values. Layers may share either tensor, but never both."""

    blocks: Tensor  # [blocks, *kv_block_shape]
    # int32 [rows, max blocks]. An entry that lies wholly behind a layer's window may name any block
    # whose values are finite.
    block_tables: Tensor


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, an RMSNorm if not. Its tensors are float32."""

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
    """The parameters of one layer's attention. Its tensors are float32."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    sliding_window: int | None = None  # the positions that a token sees, its own included
    rope: Tensor | None = None  # [positions, head_dim]: the cosines, then the sines
    q_norm: Norm | None = None  # applied to each head, before RoPE
    k_norm: Norm | None = None

    def qk_norms(self) -> tuple[Tensor | None, Tensor | None, float]:
        """Return Q's weight, K's weight and eps, which is the only form that the kernels take."""
        q = self.q_norm
        k = self.k_norm
        if q is None and k is None:
            return None, None, 0.0
        if q is None or k is None or q.eps != k.eps or q.bias is not None or k.bias is not None:
            raise ValueError("q_norm and k_norm must be two RMSNorms with the same eps, or absent")
        return q.weight, k.weight, q.eps


@dataclass(frozen=True)
class SamplingTable:
    """The sampling parameters of the running requests. Each tensor is indexed by row."""

    temperature: Tensor  # float32; 0 means greedy
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32; 0 turns it off
    seed: Tensor  # int64


class Ops(ABC, Generic[Packed]):
    """A back end. It decides the form of a packed matrix and the layout inside a KV block."""

    description: str  # for the start-up log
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
        """Prepare an [outputs, inputs] matrix for `linear` and `embed`.

        For swiglu, the matrix holds the gate projection's rows and then the up projection's. With
        `bits` (8 or 4) it is quantized, and then only `linear` can use it.
        """

    @abstractmethod
    def pack_lora(self, weight: Packed, updates: Sequence[LoraUpdate]) -> Packed:
        """Return `weight`, which may be quantized, with the LoRA adapters that `linear` will add.

        `updates` holds every adapter's updates of this matrix, in any float type, and may be empty.
        """

    @abstractmethod
    def kv_block_shape(self, num_kv_heads: int, head_dim: int, block_size: int) -> tuple[int, ...]:
        """Return the shape of one KV block, or raise ValueError for an unsupported block size."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Packed) -> Tensor:
        """Return the rows of `table` that the int32 `ids` name."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Do `x += add` in place if `add` is given, and return the norm of `x` as a new tensor."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed, batch: Batch | None = None) -> Tensor:
        """Return activation(x @ weight.T + bias + the LoRA update of each token's own adapter).

        `batch` is needed only if `pack_lora` gave the weight adapters. A token does the work of its
        own adapter only, and a token with none gets the same bits as from the weight alone.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        """Return causal attention's output, as [tokens, num_heads * head_dim].

        A row of `qkv` holds a token's Q heads, then its K heads, then its V heads, and may be
        overwritten. Q and K are normalized and rotated, and the whole batch's K and V are written
        to `cache`, before any token attends over the cache.
        """

    @abstractmethod
    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        """Draw an int32 token for each row of logits, after min-p, top-k and top-p in that order.

        `rows` and `positions` give the request's row and the position of each row of logits. Tokens
        that tie at a cut-off are all kept. The random noise depends only on the seed, the position
        and the token id.
        """

    def host_callback(self, callback: Callable[..., object], *tensors: Tensor) -> None:
        """Call `callback(*tensors)` at this point of every forward pass, captured or not.

        This is how a model runs plain torch code. The callback must change its tensors in place,
        and each of them must have a row for each token.
        """
        callback(*tensors)

    def skip_unneeded(self, wanted: Tensor | None) -> AbstractContextManager[None]:
        """In this context, an op may return garbage for the tokens whose `wanted` is 0.

        `attention` still writes every token's K and V to the cache.
        """
        return nullcontext()

    def padded(self, count: int) -> int:
        """Return the size that a captured batch of `count` tokens must be padded to."""
        return count

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        """Return a function that takes n, and runs `forward` on the first n tokens of `batch`.

        The caller refills `batch` in place before each call. A call's result is valid until the
        next call. `forward` must compute only through these ops, and must not branch on a tensor's
        values. Beyond that it may only make views, and new tensors that are empty or zero.
        """
        return lambda count: forward(batch.first(count))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
