"""Launches matrix products: plain, quantized, of experts and of LoRA adapters."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.gpu.kernels import experts, lora, matmul, rows
from tailrace_kernels.gpu.launch import COLUMNS_PER_PROGRAM, cdiv, launch, next_power_of_2
from tailrace_kernels.gpu.packing import Adapters, Matrix
from tailrace_kernels.gpu.tiles import Tile, TileTable
from tailrace_kernels.lora import rows_and_adapters
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import Activation, Routing, is_gated, unpack_activation
from tailrace_kernels.quantize import GROUP

FEW_TOKENS = 16  # up to so many get a matrix's "few" tile
# Past this, arithmetic is the limit, and it pays to dequantize a matrix once and call cuBLAS.
MAX_QUANTIZED_TOKENS = 128
MAX_SPLITS = 8
MIN_STEPS_PER_SPLIT = 2
DEQUANTIZED_ROWS_PER_PROGRAM = 64


class Products:
    """With `deterministic`, a matrix has one tile and is never split, whatever the batch."""

    def __init__(self, table: TileTable, *, deterministic: bool) -> None:
        self._table = table
        self._deterministic = deterministic

    def linear(self, x: Tensor, matrix: Matrix, batch: Batch | None) -> Tensor:
        x = x.to(matrix.dtype)  # a router is float32 in any model
        if self._deterministic or (matrix.bits and len(x) <= MAX_QUANTIZED_TOKENS):
            out = self.matmul(x, matrix)
        else:
            weight = dequantize(matrix) if matrix.bits else matrix.weight
            out = functional.linear(x, weight, matrix.bias)
        if matrix.adapters:
            self._add_lora(x, matrix.adapters, batch, out)
        return activate(out, matrix.activation)

    def matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        """With a stack of matrices, `x` has a head for each."""
        tokens = len(x)
        outputs = matrix.outputs
        num_matrices = x.shape[1] // matrix.inputs
        tile = self._tile(matrix, typical_rows=tokens)
        splits = self._count_splits(matrix, tile) if num_matrices == 1 else 1
        out = x.new_empty(tokens, num_matrices * outputs)
        parts = x.new_empty(tokens, splits, outputs, dtype=torch.float32) if splits > 1 else out
        launch(
            matmul.matmul,
            (cdiv(tokens, tile.m), cdiv(outputs, tile.n), num_matrices * splits),
            x=x,
            bias=None if splits > 1 else matrix.bias,
            out=parts,
            tokens=tokens,
            splits=splits,
            **tile_arguments(matrix, tile),
        )
        if splits > 1:
            launch(
                matmul.sum_splits,
                (tokens, cdiv(outputs, COLUMNS_PER_PROGRAM)),
                parts=parts,
                bias=matrix.bias,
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
        borders = torch.arange(len(up.weight) + 1, dtype=torch.int32, device=x.device)
        starts = torch.searchsorted(sorted_ids, borders, out_int32=True)
        hidden = activate(self._grouped_matmul(x, up, slots, starts, routing.top_k), up.activation)
        results = self._grouped_matmul(hidden, down, slots, starts, 1)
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

    def _grouped_matmul(
        self, x: Tensor, stack: Matrix, slots: Tensor, starts: Tensor, slots_per_row: int
    ) -> Tensor:
        num_experts = len(stack.weight)
        tile = self._tile(stack, typical_rows=cdiv(len(slots), num_experts))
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
            starts=starts,
            EXPERTS=num_experts,
            SLOTS_PER_ROW=slots_per_row,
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

    def _tile(self, matrix: Matrix, typical_rows: int) -> Tile:
        if matrix.dtype == torch.float32:
            return self._table.tiles["product_float32"]
        kind = f"int{matrix.bits}" if matrix.bits else "plain"
        if self._deterministic:
            return self._table.tiles[f"deterministic_{kind}"]
        return self._table.tiles[f"{'few' if typical_rows <= FEW_TOKENS else 'many'}_{kind}"]

    def _count_splits(self, matrix: Matrix, tile: Tile) -> int:
        """A matrix with few outputs would leave much of the card idle, so its inputs are split."""
        wanted = tile.occupancy * self._table.multiprocessors // cdiv(matrix.outputs, tile.n)
        return max(1, min(wanted, matrix.inputs // tile.k // MIN_STEPS_PER_SPLIT, MAX_SPLITS))


def matrix_arguments(matrix: Matrix) -> dict[str, Any]:
    return {
        "weight": matrix.weight,
        "scales": matrix.scales,
        "outputs": matrix.outputs,
        "inputs": matrix.inputs,
        "BITS": matrix.bits,
        "GROUP": GROUP.get(matrix.bits, 0),
    }


def tile_arguments(matrix: Matrix, tile: Tile) -> dict[str, Any]:
    blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k}
    return matrix_arguments(matrix) | blocks | tile.options


def dequantize(matrix: Matrix) -> Tensor:
    out = matrix.weight.new_empty(matrix.outputs, matrix.inputs, dtype=matrix.dtype)
    launch(
        matmul.dequantize,
        (cdiv(matrix.inputs, matmul.PIECE.value), cdiv(len(out), DEQUANTIZED_ROWS_PER_PROGRAM)),
        out=out,
        BLOCK_N=DEQUANTIZED_ROWS_PER_PROGRAM,
        **matrix_arguments(matrix),
    )
    return out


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
