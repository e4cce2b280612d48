"""The GPU's ops. The longer ones have files of their own. Activations have the weights' dtype."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_kernels.copies import staged, upload
from tailrace_kernels.gpu import graphs, recurrent
from tailrace_kernels.gpu.attention import PagedAttention, write_cache
from tailrace_kernels.gpu.card import Card
from tailrace_kernels.gpu.kernels import rows, sample
from tailrace_kernels.gpu.launch import (
    COLUMNS_PER_PROGRAM,
    cdiv,
    launch,
    next_power_of_2,
    row_stride,
)
from tailrace_kernels.gpu.libraries import LIBRARIES
from tailrace_kernels.gpu.matrices import packing, quantized
from tailrace_kernels.gpu.matrices.packing import Matrix
from tailrace_kernels.gpu.matrices.products import Products
from tailrace_kernels.gpu.tiles import TileTable
from tailrace_kernels.ops import Batch, Ops, PagedCache, SamplingTable
from tailrace_kernels.params import (
    GATE_FORMULAS,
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

LOGITS_AT_ONCE = 4096


class TritonOps(Ops[Matrix]):
    """The GPU back end. With a CPU device it runs only under TRITON_INTERPRET=1.

    With `deterministic`, a token's bits do not depend on its batch. `attention_library` names one
    of `LIBRARIES`, to use in place of our own attention.
    """

    kv_dtypes = (*Ops.kv_dtypes, torch.float8_e4m3fn)
    prefers_flat_scales = True
    vocab_multiple = 128  # cuBLAS has no fast kernel for rows of logits that are not aligned

    def __init__(
        self,
        device: torch.device,
        *,
        deterministic: bool = False,
        attention_library: str | None = None,
        tiles: TileTable | None = None,
    ) -> None:
        self.device = device
        card = Card.of(device)
        card.check_age()
        tiles = tiles or TileTable.load(card.arch, card.multiprocessors)
        notes = [card.name, f"tiles tuned on {tiles.tuned_on}" if tiles.tuned_on else "not tuned"]
        if deterministic:
            notes.append("deterministic")
        self._products = Products(tiles, deterministic=deterministic)
        self._recurrences = recurrent.Recurrences(tiles, deterministic=deterministic)
        self._attend: Callable[[Tensor, Attention, PagedCache, Batch], Tensor]
        if attention_library:
            self._attend = LIBRARIES[attention_library](card.arch)
            self.can_capture = LIBRARIES[attention_library].can_capture
            notes.append(f"{attention_library} attention")
        else:
            self._attend = PagedAttention(tiles, deterministic=deterministic)
        self.description = f"Triton kernels ({', '.join(notes)})"

    def activation_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return weight_dtype

    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none"
    ) -> Matrix:
        return packing.pack(weight, bias, activation, self.device)

    def pack_lora(self, weight: Matrix, updates: Sequence[LoraUpdate]) -> Matrix:
        return packing.pack_lora(weight, updates) if updates else weight

    def stack(self, weights: Sequence[Matrix]) -> Matrix:
        return packing.stack(weights)

    def kv_block_shape(
        self, num_kv_heads: int, head_dim: int, block_size: int, *, is_latent: bool = False
    ) -> tuple[int, ...]:
        return 1 if is_latent else 2, num_kv_heads, block_size, head_dim

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        [part] = table.parts
        if part.bits:
            return quantized.embed(ids, part, table.inputs, table.dtype)
        return part.weight.index_select(0, ids)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out = x.new_empty(x.shape)
        group_size = norm.group_size or x.shape[1]
        block = next_power_of_2(group_size)
        launch(
            rows.add_norm,
            (len(x), x.shape[1] // group_size),
            x=x,
            add=add,
            weight=norm.weight,
            bias=norm.bias,
            out=out,
            x_stride=x.stride(0),
            group_size=group_size,
            eps=norm.eps,
            BLOCK=block,
            num_warps=min(16, max(1, block // 256)),
        )
        return out

    def gate(self, x: Tensor, gate: Tensor, activation: GateActivation) -> Tensor:
        return pointwise(GATE_FORMULAS[activation], x, gate)

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
        return pointwise("scaled_sum", x, add, factor)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return pointwise("soft_cap", x, None, cap)

    def linear(self, x: Tensor, weight: Matrix, batch: Batch | None = None) -> Tensor:
        return self._products.linear(x, weight, batch)

    def linear_per_head(self, x: Tensor, weights: Matrix) -> Tensor:
        [part] = weights.parts
        return self._products.matmul(x, part)

    def experts(
        self, x: Tensor, router_logits: Tensor, routing: Routing, up: Matrix, down: Matrix
    ) -> Tensor:
        return self._products.experts(x, router_logits, routing, up, down)

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Attention,
        cache: PagedCache,
        batch: Batch,
    ) -> Tensor:
        q = write_cache(q, k, v, layer, cache, batch)
        return self._attend(q, layer, cache, batch)

    def conv(self, x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
        return recurrent.conv(x, layer, states, batch)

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
        return self._recurrences(q, k, v, dt, beta, layer, states, batch)

    def mask(self, logits: Tensor, logits_rows: Sequence[int], allowed: NDArray[np.uint8]) -> None:
        vocab_size = logits.shape[1]
        launch(
            sample.mask_logits,
            (len(allowed), cdiv(vocab_size, LOGITS_AT_ONCE)),
            logits=logits,
            logits_rows=upload(logits_rows, self.device),
            allowed=staged(allowed, self.device).to(self.device, non_blocking=True),
            allowed_stride=allowed.shape[1],
            vocab_size=vocab_size,
            BLOCK=LOGITS_AT_ONCE,
        )

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        count, vocab_size = logits.shape
        out = logits.new_empty(count, dtype=torch.int32)
        launch(
            sample.sample,
            (count,),
            logits=logits,
            listed_scores=torch.empty_like(logits),
            listed_ids=torch.empty_like(logits, dtype=torch.int32),
            rows=rows,
            positions=positions,
            temperatures=table.temperature,
            top_ps=table.top_p,
            min_ps=table.min_p,
            top_ks=table.top_k,
            seeds=table.seed,
            out=out,
            vocab_size=vocab_size,
            BLOCK=min(LOGITS_AT_ONCE, next_power_of_2(vocab_size)),
            num_warps=16,
        )
        return out

    def warm_up_sizes(self, max_tokens: int) -> Sequence[int]:
        """Each range of sizes that shares a kernel has a power of two in it, or is the last."""
        powers = [1 << exponent for exponent in range((max_tokens - 1).bit_length())]
        return [*powers, max_tokens]

    def padded(self, count: int) -> int:
        return graphs.bucket(count)

    def capture(self, forward: Callable[[Batch], Tensor], batch: Batch) -> Callable[[int], Tensor]:
        return graphs.Graphs(forward, batch)


def pointwise(formula: str, x: Tensor, y: Tensor | None, constant: float = 0) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    launch(
        rows.pointwise,
        (tokens, cdiv(width, COLUMNS_PER_PROGRAM)),
        x=x,
        y=y,
        out=out,
        x_stride=x.stride(0),
        y_stride=row_stride(y),
        width=width,
        constant=float(constant),
        FORMULA=formula,
        Y_STEP=int(y is not None and y.shape[1] > 1),
        BLOCK=COLUMNS_PER_PROGRAM,
    )
    return out
