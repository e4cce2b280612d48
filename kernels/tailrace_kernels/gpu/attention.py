"""Launches the write to the KV cache, and attention."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace_kernels.chunks import WorkLists
from tailrace_kernels.gpu.kernels import attention as kernels
from tailrace_kernels.gpu.kernels.cache import rope_and_cache
from tailrace_kernels.gpu.launch import block_for, cdiv, launch, row_stride
from tailrace_kernels.gpu.tiles import Tile, TileTable
from tailrace_kernels.gpu.work_lists import AttentionPlanner
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Attention

UNLIMITED = 2**30
MAX_DECODE_TOKENS = 16  # a chunk this short, such as a token and its draft, gets the decode tile
HEADS_PER_WRITE = 8


class MergeShape(NamedTuple):
    """What a program of `merge_parts` loads at a time."""

    parts: int
    values: int  # of each part
    stages: int


# A decode has few rows and many parts, so waiting for each part in turn would take longest.
DECODE_MERGE = MergeShape(parts=32, values=256, stages=1)
MERGE = MergeShape(parts=1, values=2048, stages=6)


def cache_arguments(layer: Attention, cache: PagedCache) -> dict[str, Any]:
    return {
        "cache": cache.blocks,
        "block_tables": cache.block_tables,
        "block_stride": cache.blocks.stride(0),
        "max_blocks": cache.block_tables.shape[1],
        "DIM": layer.head_dim,
        "BLOCK_SIZE": cache.blocks.shape[3],
    }


def head_arguments(layer: Attention) -> dict[str, Any]:
    return {"HEADS": layer.num_heads, "KV_HEADS": layer.num_kv_heads, "VALUE_DIM": layer.value_dim}


def write_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, layer: Attention, cache: PagedCache, batch: Batch
) -> Tensor:
    """Return the queries, normalized and rotated."""
    q_out = q.new_empty(q.shape)
    q_norm, k_norm, v_norm, eps = layer.norm_weights()
    rope = layer.rope
    axes, offsets = batch.mrope_of(layer)
    launch(
        rope_and_cache,
        (len(q), cdiv(layer.num_heads, HEADS_PER_WRITE)),
        q=q,
        k=k,
        v=v,
        q_out=q_out,
        positions=batch.positions,
        rows=batch.rows,
        rope=rope.table if rope else None,
        rope_axes=axes,
        rope_offsets=offsets,
        q_norm=q_norm,
        k_norm=k_norm,
        v_norm=v_norm,
        q_stride=row_stride(q),
        k_stride=row_stride(k),
        v_stride=row_stride(v),
        eps=eps,
        ROPE_START=layer.latent_dim or 0,
        ROPE_DIM=rope.dim if rope else 0,
        ANGLES=rope.num_angles if rope else 0,
        CACHE_MAX=torch.finfo(cache.blocks.dtype).max,
        BLOCK_H=HEADS_PER_WRITE,
        BLOCK_D=block_for(layer.head_dim),
        num_warps=4 if layer.head_dim <= 256 else 8,
        **cache_arguments(layer, cache),
        **head_arguments(layer),
    )
    return q_out


class PagedAttention:
    """Gives decodes and prompts a launch each, or one for both if `deterministic`."""

    def __init__(self, table: TileTable, *, deterministic: bool) -> None:
        self._table = table
        self._deterministic = deterministic
        # By the name of its tile: the shortest and the longest chunk that a launch takes.
        self._phases = {
            "decode": (1, MAX_DECODE_TOKENS),
            "prefill": (MAX_DECODE_TOKENS + 1, UNLIMITED),
        }
        if deterministic:
            self._phases = {"deterministic": (1, UNLIMITED)}

    def __call__(self, q: Tensor, layer: Attention, cache: PagedCache, batch: Batch) -> Tensor:
        out = q.new_empty(len(q), layer.num_heads * layer.value_dim)
        lists = batch.get_work_lists()
        for phase, (min_size, _) in self._phases.items():
            if len(q) >= min_size:
                self._attend(q, out, layer, cache, batch, lists, phase)
        return out

    def _attend(
        self,
        q: Tensor,
        out: Tensor,
        layer: Attention,
        cache: PagedCache,
        batch: Batch,
        lists: WorkLists,
        phase: str,
    ) -> None:
        itemsize = max(q.itemsize, cache.blocks.itemsize)
        tile = self._table.tiles[tile_name(phase, layer, itemsize)]
        group = layer.num_heads // layer.num_kv_heads
        tiles_per_group = cdiv(group, tile.m)
        tile_heads = cdiv(group, tiles_per_group)
        head_tiles = layer.num_kv_heads * tiles_per_group
        planner = self._planner(phase, tile, layer, cache, tile.m // tile_heads, head_tiles)
        work = lists.get(planner, len(q))
        items = work[planner.num_pieces :]
        num_ahead, num_behind = batch.seen_by(layer)

        block_d = block_for(layer.value_dim)
        num_part_rows = planner.max_parts * head_tiles * tile.m
        common = {
            "out": out,
            "part_sums": q.new_empty(num_part_rows, block_d, dtype=torch.float32),
            "part_totals": q.new_empty(num_part_rows, 2, dtype=torch.float32),
            "sinks": layer.sinks,
            "HEAD_TILES": head_tiles,
            "TILE_HEADS": tile_heads,
            "TILE_TOKENS": planner.tile_tokens,
            "BLOCK_M": tile.m,
            "BLOCK_D": block_d,
            **head_arguments(layer),
        }
        launch(
            kernels.attend,
            (len(items) * head_tiles,),
            q=q,
            items=items,
            num_ahead=num_ahead,
            num_behind=num_behind,
            window=planner.window,
            scale=layer.scale * math.log2(math.e),
            soft_cap=layer.soft_cap * math.log2(math.e) if layer.soft_cap else None,
            FIXED_SPAN=tile.k if self._deterministic else 0,
            BLOCK_N=tile.n,
            BLOCK_TAIL=block_for(layer.head_dim - layer.value_dim) if layer.latent_dim else 0,
            MASKS_ONLY_EDGES=phase == "prefill",
            **tile.options,
            **cache_arguments(layer, cache),
            **common,
        )
        merge = DECODE_MERGE if phase == "decode" else MERGE
        block_rows = min(tile.m, max(1, merge.values // block_d))
        max_merges = min(planner.num_pieces, len(q))
        launch(
            kernels.merge_parts,
            (max_merges, head_tiles, tile.m // block_rows),
            items=work,
            BLOCK_ROWS=block_rows,
            BLOCK_PARTS=merge.parts,
            STAGES=merge.stages,
            **common,
        )

    def _planner(
        self,
        phase: str,
        tile: Tile,
        layer: Attention,
        cache: PagedCache,
        tile_tokens: int,
        head_tiles: int,
    ) -> AttentionPlanner:
        num_pieces = max(1, tile.occupancy * self._table.multiprocessors // head_tiles)
        max_parts = 2 * num_pieces  # the last piece of a tile may be nearly empty
        if self._deterministic:  # the longest context must have room for a part for each span
            max_parts += cdiv(cache.block_tables.shape[1] * cache.blocks.shape[3], tile.k)
        min_size, max_size = self._phases[phase]
        return AttentionPlanner(
            min_size=min_size,
            max_size=max_size,
            tile_tokens=tile_tokens,
            window=min(layer.sliding_window or UNLIMITED, UNLIMITED),
            span=tile.k,
            num_pieces=num_pieces,
            max_parts=max_parts,
            has_fixed_pieces=self._deterministic,
            image_attention=layer.image_attention,
        )


def tile_name(phase: str, layer: Attention, itemsize: int) -> str:
    """Wider heads need smaller tiles, to fit in registers and shared memory."""
    if itemsize == 4:
        return "attention_float32"
    if layer.latent_dim:
        return f"{phase}_latent"
    return f"{phase}_{min(512, max(128, block_for(layer.head_dim)))}"
