"""The interface between a model and the hardware.

Activations are matrices with a row for each token. An op's input may be a slice of a wider matrix's
columns, except for the `x` of a matrix product and the `add` of a norm.

Each running request owns one row of the block tables, of the recurrent states, of the sampling
table and of `Batch.adapters`; that number is "the request's row".
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_kernels.chunks import WorkLists, find_work_lists
from tailrace_kernels.copies import upload
from tailrace_kernels.params import (
    Activation,
    Attention,
    Conv,
    GateActivation,
    LoraUpdate,
    Norm,
    Recurrence,
    Routing,
)
from tailrace_kernels.quantized_weight import Weight

Packed = TypeVar("Packed")  # a back end's own form of a matrix
Stack = Any  # a back end's own form of several matrices of one shape
Layout = dict[str, Any]  # a packed matrix as tensors, within what JSON can hold


class BackendError(Exception):
    """The back end cannot run here, or not as it was asked to. The message says what to do."""


@dataclass(frozen=True)
class Batch:
    """One step's tokens, as flat int32 tensors. A request's tokens are adjacent and in order."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: the row of the token's request
    adapters: Tensor | None = None  # [rows]: the number of the request's LoRA adapter, or 0
    wanted: Tensor | None = None  # [tokens]: 0 if nothing will read the token's hidden state
    # [tokens]: 1 if the token must leave no trace in a recurrent state. Such tokens are the last of
    # their request: drafts, which may be wrong, and padding.
    tentative: Tensor | None = None
    work_lists: WorkLists | None = None  # without them, a GPU's ops wait for the device
    # The rest are for images, and are None in a model that has no use for them.
    is_text: Tensor | None = None  # float32 [tokens, 1]: 0 for an image's token, and otherwise 1
    image_features: Tensor | None = None  # float32 [tokens, features]: zeros for text
    rope_offsets: Tensor | None = None  # [tokens, MROPE_AXES]: added to the position, for RoPE only
    # [tokens]: the tokens of the same image that follow and that precede the token. Those that
    # follow must be in the cache or in the batch.
    num_ahead: Tensor | None = None
    num_behind: Tensor | None = None

    def first(self, count: int) -> "Batch":
        """Return a view of the first `count` tokens."""

        def cut(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[:count]

        return Batch(
            token_ids=self.token_ids[:count],
            positions=self.positions[:count],
            rows=self.rows[:count],
            adapters=self.adapters,
            wanted=cut(self.wanted),
            tentative=cut(self.tentative),
            work_lists=self.work_lists,
            is_text=cut(self.is_text),
            image_features=cut(self.image_features),
            rope_offsets=cut(self.rope_offsets),
            num_ahead=cut(self.num_ahead),
            num_behind=cut(self.num_behind),
        )

    def get_work_lists(self) -> WorkLists:
        if self.work_lists:
            return self.work_lists
        return find_work_lists(
            self.rows, self.positions, self.tentative, self.num_ahead, self.num_behind
        )

    def seen_by(self, layer: Attention) -> tuple[Tensor | None, Tensor | None]:
        """Return `num_ahead` and `num_behind`, each only if the layer heeds it."""
        num_ahead = None if layer.image_attention == "causal" else self.num_ahead
        num_behind = self.num_behind if layer.image_attention == "whole" else None
        return num_ahead, num_behind

    def mrope_of(self, layer: Attention) -> tuple[Tensor | None, Tensor | None]:
        """Return the axes of the layer's RoPE and `rope_offsets`, unless either is absent."""
        if layer.rope is None or layer.rope.axes is None or self.rope_offsets is None:
            return None, None
        return layer.rope.axes, self.rope_offsets


@dataclass(frozen=True)
class PagedCache:
    """One layer's keys and values."""

    blocks: Tensor  # [blocks, *kv_block_shape]; there may be a gap between one block and the next
    # int32 [rows, max blocks]. An entry that lies wholly behind a layer's window may name any block
    # whose values are finite.
    block_tables: Tensor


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
    vocab_multiple = 1  # the output head is padded to a multiple of so many rows
    can_capture = True
    prefers_flat_scales = False  # whether a quantized matrix is faster with no multipliers
    layout_name: str | None = None  # if it can use stored layouts: those with the same name

    def activation_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    @abstractmethod
    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Packed:
        """Prepare an [outputs, inputs] matrix for `linear`, or unless it is mixed, for `embed`."""

    def to_layout(self, packed: Packed) -> Layout:
        """Return the matrix of `pack`'s result as plain data. It needs a `layout_name`."""
        raise NotImplementedError

    def from_layout(self, layout: Layout, bias: Tensor | None, activation: Activation) -> Packed:
        """Do what `pack` did, using the layout's own memory, which may be read-only."""
        raise NotImplementedError

    @abstractmethod
    def pack_lora(self, weight: Packed, updates: Sequence[LoraUpdate]) -> Packed:
        """Return `weight`, which may be quantized, with the LoRA adapters that `linear` will add.

        `updates` holds every adapter's updates of this matrix, in any float type, and may be empty.
        """

    @abstractmethod
    def stack(self, weights: Sequence[Packed]) -> Stack:
        """Join matrices that were packed alike, and have no adapters."""

    @abstractmethod
    def kv_block_shape(
        self, num_kv_heads: int, head_dim: int, block_size: int, *, is_latent: bool = False
    ) -> tuple[int, ...]:
        """Return the shape of one KV block, or raise ValueError for an unsupported block size."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Packed) -> Tensor:
        """Return the rows of `table` that the int32 `ids` name."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Do `x += add` in place if `add` is given, and return the norm of `x` as a new tensor."""

    @abstractmethod
    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        """Return x * activation(gate). `gate` is as wide as `x`, or has one column."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
        """Return (x + add) * factor."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self.scale(x, 1.0, add=y)

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Return cap * tanh(x / cap)."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed, batch: Batch | None = None) -> Tensor:
        """Return activation(x @ weight.T + bias + the LoRA update of each token's own adapter).

        `batch` is needed only if `pack_lora` gave the weight adapters. A token does the work of its
        own adapter only, and a token with none gets the same bits as from the weight alone.
        """

    @abstractmethod
    def linear_per_head(self, x: Tensor, weights: Stack) -> Tensor:
        """Split `x` into a head for each matrix, multiply each by its own, and join the results."""

    @abstractmethod
    def experts(
        self, x: Tensor, router_logits: Tensor, routing: Routing, up: Stack, down: Stack
    ) -> Tensor:
        """Return the weighted sum of down(up(x)) over each token's experts, its best one first."""

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Attention,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        """Return attention's output, as [tokens, num_heads * value_dim]. For text it is causal.

        The norms and RoPE are applied, and the whole batch's K and V are written to `cache`, before
        any token attends over it. `q` may be overwritten, and `k` and `v` may be one tensor. A
        latent layer has no `v`. With no `k`, the layer only reads what another layer has cached.
        """

    @abstractmethod
    def conv(self, x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
        """Convolve each request's tokens. `states` is as for `recurrence`."""

    @abstractmethod
    def recurrence(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor | None,
        layer: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Run the gated delta rule if `beta` is given, and Mamba2's scan if not.

        `states` is float32 [rows, layer.state_size]. A request goes on from its row, or from zeros
        at position 0. The row is left with the state after its last token that is not tentative.
        """

    def mask(self, logits: Tensor, logits_rows: Sequence[int], allowed: NDArray[np.uint8]) -> None:
        """Ban tokens in some rows of `logits`, in place, by setting their logits to -inf.

        `logits_rows` ascend, and `allowed` has a row for each. It has a bit for each token, lowest
        first, which is set unless the token is banned.
        """
        bits = np.unpackbits(~allowed, axis=1, count=logits.shape[1], bitorder="little")
        banned = torch.from_numpy(bits.view(bool))
        if len(logits_rows) == len(logits):
            logits.masked_fill_(banned, -torch.inf)
            return
        rows = upload(logits_rows, logits.device, np.int64)
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -torch.inf))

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

        Every token still reaches the KV cache and the recurrent states.
        """
        return nullcontext()

    def warm_up_sizes(self, max_tokens: int) -> Sequence[int]:
        """Return batch sizes that together make every op compile all that it will ever need."""
        return ()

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
