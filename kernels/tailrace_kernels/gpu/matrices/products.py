"""Launches matrix products: plain, quantized, of experts and of LoRA adapters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.kernels import experts, lora, matmul, rows
from tailrace_kernels.gpu.launch import COLUMNS_PER_PROGRAM, cdiv, launch, next_power_of_2
from tailrace_kernels.gpu.matrices.packing import Adapters, Matrix, Part
from tailrace_kernels.gpu.matrices.quantized import arrange_inputs, dequantize, part_arguments
from tailrace_kernels.gpu.tiles import Tile, TileTable
from tailrace_kernels.lora import rows_and_adapters
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Activation, Routing, is_gated, unpack_activation

FEW_TOKENS = 16  # up to so many get a matrix's "few" tile
# Past this, arithmetic is the limit, and it pays to dequantize a matrix once and call cuBLAS.
MAX_QUANTIZED_TOKENS = 128
MAX_SPLITS = 8
MIN_STEPS_PER_SPLIT = 2


class Dispatch(NamedTuple):
    """Which expert each slot goes to; see kernels/experts.py."""

    expert_of_slot: Tensor
    slots: Tensor  # sorted by expert
    starts: Tensor  # where each expert's slots begin


class Products:
    """With `deterministic`, a matrix has one tile and is never split, whatever the batch."""

    def __init__(self, table: TileTable, *, deterministic: bool) -> None:
        self._table = table
        self._deterministic = deterministic

    def linear(self, x: Tensor, matrix: Matrix, batch: Batch | None) -> Tensor:
        x = x.to(matrix.dtype)  # a router is float32 in any model
        out = side_by_side([self._multiply(arrange_inputs(x, part), part) for part in matrix.parts])
        if matrix.adapters:
            self._add_lora(x, matrix.adapters, batch, out)
        return activate(out, matrix.activation)

    def _multiply(self, x: Tensor, part: Part) -> Tensor:
        if self._deterministic or (part.bits and len(x) <= MAX_QUANTIZED_TOKENS):
            return self.matmul(x, part)
        weight = dequantize(part, x.dtype) if part.bits else part.weight
        return functional.linear(x, weight, part.bias)

    def matmul(self, x: Tensor, part: Part) -> Tensor:
        """With a stack of matrices, `x` has a head for each."""
        tokens = len(x)
        outputs = part.outputs
        num_matrices = x.shape[1] // part.columns
        tile = self._tile(part, x.dtype, typical_rows=tokens)
        splits = self._count_splits(part, tile) if num_matrices == 1 else 1
        out = x.new_empty(tokens, num_matrices * outputs)
        parts = x.new_empty(tokens, splits, outputs, dtype=torch.float32) if splits > 1 else out
        launch(
            matmul.matmul,
            (cdiv(tokens, tile.m), cdiv(outputs, tile.n), num_matrices * splits),
            x=x,
            bias=None if splits > 1 else part.bias,
            out=parts,
            tokens=tokens,
            splits=splits,
            **tile_arguments(part, tile),
        )
        if splits > 1:
            launch(
                matmul.sum_splits,
                (tokens, cdiv(outputs, COLUMNS_PER_PROGRAM)),
                parts=parts,
                bias=part.bias,
                out=out,
                outputs=outputs,
                SPLITS=splits,
                BLOCK=COLUMNS_PER_PROGRAM,
            )
        return out

    def experts(
        self, x: Tensor, router_logits: Tensor, routing: Routing, up: Matrix, down: Matrix
    ) -> Tensor:
        ids, weights = route(router_logits, routing)
        sorted_ids, slots = ids.sort(stable=True)
        borders = torch.arange(router_logits.shape[1] + 1, dtype=torch.int32, device=x.device)
        starts = torch.searchsorted(sorted_ids, borders, out_int32=True)
        dispatch = Dispatch(ids, slots, starts)
        hidden = side_by_side([self._grouped_matmul(x, part, dispatch) for part in up.parts])
        hidden = activate(hidden, up.activation)
        results = side_by_side(
            [self._grouped_matmul(hidden, part, dispatch) for part in down.parts]
        )
        out = x.new_empty(len(x), down.outputs)
        launch(
            experts.combine,
            (len(x), cdiv(down.outputs, COLUMNS_PER_PROGRAM)),
            results=results,
            weights=weights,
            out=out,
            width=down.outputs,
            TOP_K=routing.top_k,
            BLOCK=COLUMNS_PER_PROGRAM,
        )
        return out

    def _grouped_matmul(self, x: Tensor, stack: Part, dispatch: Dispatch) -> Tensor:
        """`x` has a row for each token, or for each slot."""
        x = arrange_inputs(x, stack, dispatch.expert_of_slot)
        slots = dispatch.slots
        num_experts = len(stack.weight)
        tile = self._tile(stack, x.dtype, typical_rows=cdiv(len(slots), num_experts))
        out = x.new_empty(len(slots), stack.outputs)
        # Each expert in use may leave one tile partly empty.
        max_tiles = len(slots) // tile.m + min(num_experts, len(slots))
        launch(
            experts.grouped_matmul,
            (max_tiles, cdiv(stack.outputs, tile.n)),
            x=x,
            bias=stack.bias,
            out=out,
            slots=slots,
            starts=dispatch.starts,
            EXPERTS=num_experts,
            SLOTS_PER_ROW=len(slots) // len(x),
            BLOCK_E=next_power_of_2(num_experts),
            **tile_arguments(stack, tile),
        )
        return out

    def _add_lora(self, x: Tensor, adapters: Adapters, batch: Batch | None, out: Tensor) -> None:
        token_rows, adapter_of_row = rows_and_adapters(batch)
        tokens, inputs = x.shape
        outputs = out.shape[1]
        common = {
            "shrunk": x.new_empty(tokens, adapters.max_rank),
            "rows": token_rows,
            "adapter_of_row": adapter_of_row,
            "table": adapters.table,
            "tokens": tokens,
            "max_rank": adapters.max_rank,
        }
        shrink = self._table.tiles["lora_shrink"]
        launch(
            lora.lora_shrink,
            (cdiv(tokens, shrink.m), cdiv(adapters.max_rank, shrink.n), len(adapters.table)),
            x=x,
            a=adapters.a,
            inputs=inputs,
            BLOCK_M=shrink.m,
            BLOCK_R=shrink.n,
            BLOCK_K=shrink.k * 2 // x.itemsize,  # float32 must fit in the same shared memory
            **shrink.options,
            **common,
        )
        expand = self._table.tiles["lora_expand"]
        launch(
            lora.lora_expand,
            (cdiv(tokens, expand.m), cdiv(outputs, expand.n), len(adapters.table)),
            b=adapters.b,
            out=out,
            outputs=outputs,
            BLOCK_M=expand.m,
            BLOCK_N=expand.n,
            BLOCK_R=expand.k,
            **expand.options,
            **common,
        )

    def _tile(self, part: Part, dtype: torch.dtype, typical_rows: int) -> Tile:
        if dtype == torch.float32:
            return self._table.tiles["product_float32"]
        kind = tile_kind(part)
        if self._deterministic:
            return self._table.tiles[f"deterministic_{kind}"]
        return self._table.tiles[f"{'few' if typical_rows <= FEW_TOKENS else 'many'}_{kind}"]

    def _count_splits(self, part: Part, tile: Tile) -> int:
        """A matrix with few outputs would leave much of the card idle, so its inputs are split."""
        wanted = tile.occupancy * self._table.multiprocessors // cdiv(part.outputs, tile.n)
        return max(1, min(wanted, part.columns // tile.k // MIN_STEPS_PER_SPLIT, MAX_SPLITS))


def tile_kind(part: Part) -> str:
    """int4's tiles leave a thread few registers, so formats with more to decode take int8's."""
    tables = part.tables
    if tables is None:
        return "plain"
    extras = tables.zeros, tables.mins, tables.multipliers
    is_simple = tables.kind == "int4" and all(each is None for each in extras)
    return "int4" if is_simple else "int8"


def side_by_side(outputs: list[Tensor]) -> Tensor:
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def tile_arguments(part: Part, tile: Tile) -> dict[str, Any]:
    blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k}
    return part_arguments(part) | blocks | tile.options


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    gated = is_gated(activation)
    width = x.shape[1] // 2 if gated else x.shape[1]
    name, alpha, limit = unpack_activation(activation)
    out = x.new_empty(len(x), width)
    launch(
        rows.activate,
        (len(x), cdiv(width, COLUMNS_PER_PROGRAM)),
        x=x,
        out=out,
        width=width,
        alpha=alpha,
        limit=limit,
        NAME=name,
        GATED=int(gated),
        BLOCK=COLUMNS_PER_PROGRAM,
    )
    return out


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return the expert and the weight of each slot; see kernels/experts.py."""
    tokens, num_experts = logits.shape
    routing.check(num_experts)
    ids = logits.new_empty(tokens * routing.top_k, dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    launch(
        experts.route,
        (tokens,),
        logits=logits,
        bias=routing.bias,
        scales=routing.scales,
        ids=ids,
        weights=weights,
        EXPERTS=num_experts,
        TOP_K=routing.top_k,
        GROUPS=routing.num_groups,
        TOP_GROUPS=routing.top_groups,
        SIGMOID=routing.scoring == "sigmoid",
        RENORMALIZES=routing.renormalizes,
        BLOCK_E=next_power_of_2(num_experts),
        num_warps=1,
    )
    return ids, weights
