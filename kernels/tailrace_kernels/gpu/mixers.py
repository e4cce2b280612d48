"""Launches the kernels through which a token sees earlier ones: attention and the recurrent ops."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from tailrace_kernels.gpu import attention, recurrent
from tailrace_kernels.gpu.cache import rope_and_cache
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Attention, Conv, Recurrence

MAX_KV_SPLITS = 16
MAX_PARTS_BYTES = 128 << 20
NO_WINDOW = 2**30
HEADS_PER_PROGRAM = 8
CHANNELS_PER_PROGRAM = 512
STATE_COLUMNS_PER_PROGRAM = 32


@dataclass(frozen=True)
class SplitKV:
    """Tests shrink these, to reach split-KV with short sequences."""

    span: int = 512  # the positions in a span; see attention.py
    # Split-KV is used when attention would have at most this many programs without it, which is
    # about one for each multiprocessor, and when its partial results fit in MAX_PARTS_BYTES.
    threshold: int = 128


def row_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


def block_for(size: int) -> int:
    """Return the side of a tile that covers `size`. Tensor cores need at least 16."""
    return max(16, int(triton.next_power_of_2(size)))


def cache_arguments(layer: Attention, cache: PagedCache, batch: Batch) -> dict[str, Any]:
    """Return the arguments that `rope_and_cache` and `attend` both take."""
    return {
        "cache": cache.blocks,
        "positions": batch.positions,
        "rows": batch.rows,
        "block_tables": cache.block_tables,
        "block_stride": cache.blocks.stride(0),
        "max_blocks": cache.block_tables.shape[1],
        "HEADS": layer.num_heads,
        "KV_HEADS": layer.num_kv_heads,
        "DIM": layer.head_dim,
        "VALUE_DIM": layer.value_dim,
        "BLOCK_SIZE": cache.blocks.shape[3],
    }


def write_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, layer: Attention, cache: PagedCache, batch: Batch
) -> Tensor:
    """Return the queries, normalized and rotated."""
    q_out = q.new_empty(q.shape)
    q_norm, k_norm, v_norm, eps = layer.norm_weights()
    rope = layer.rope
    rope_and_cache[len(q), triton.cdiv(layer.num_heads, HEADS_PER_PROGRAM)](
        q=q,
        k=k,
        v=v,
        q_out=q_out,
        rope=rope.table if rope else None,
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
        BLOCK_H=HEADS_PER_PROGRAM,
        BLOCK_D=block_for(layer.head_dim),
        **cache_arguments(layer, cache, batch),
    )
    return q_out


def attend(q: Tensor, layer: Attention, cache: PagedCache, batch: Batch, split: SplitKV) -> Tensor:
    tokens = len(q)
    out = q.new_empty(tokens, layer.num_heads * layer.value_dim)
    max_spans = triton.cdiv(cache.block_tables.shape[1] * cache.blocks.shape[3], split.span)
    parts = split_kv_buffer(q, layer, max_spans, split)
    kv_splits = 1 if parts is None else min(max_spans, MAX_KV_SPLITS)
    # Wide heads get smaller tiles, so that a program fits in shared memory.
    block_d = block_for(layer.value_dim)
    head_bytes = block_d * max(q.itemsize, cache.blocks.itemsize)
    block_m = 64 if head_bytes <= 256 else 32 if head_bytes <= 512 else 16
    head_tiles = triton.cdiv(layer.num_heads // layer.num_kv_heads, block_m)
    common = {
        "out": out,
        "parts": parts,
        "sinks": layer.sinks,
        "max_spans": max_spans,
        "window": layer.sliding_window or NO_WINDOW,
        "SPAN": split.span,
        "BLOCK_D": block_d,
    }
    attention.attend[tokens, layer.num_kv_heads * head_tiles, kv_splits](
        q=q,
        tokens=tokens,
        scale=layer.scale * math.log2(math.e),
        soft_cap=layer.soft_cap * math.log2(math.e) if layer.soft_cap else None,
        BLOCK_M=block_m,
        BLOCK_N=min(64, split.span, max(16, 16384 // head_bytes)),
        BLOCK_TAIL=block_for(layer.head_dim - layer.value_dim) if layer.latent_dim else 0,
        num_stages=2,
        num_warps=4 if block_d <= 256 else 8,
        **common,
        **cache_arguments(layer, cache, batch),
    )
    if parts is not None:
        attention.merge_spans[tokens, triton.cdiv(layer.num_heads, HEADS_PER_PROGRAM)](
            positions=batch.positions,
            HEADS=layer.num_heads,
            VALUE_DIM=layer.value_dim,
            BLOCK_H=HEADS_PER_PROGRAM,
            **common,
        )
    return out


def split_kv_buffer(q: Tensor, layer: Attention, max_spans: int, split: SplitKV) -> Tensor | None:
    """Return a buffer for the spans' partial results, or None if split-KV does not pay."""
    size = len(q) * layer.num_heads * max_spans * (layer.value_dim + 2)
    has_few_programs = len(q) * layer.num_kv_heads <= split.threshold
    if has_few_programs and max_spans > 1 and size * 4 <= MAX_PARTS_BYTES:
        return q.new_empty(size, dtype=torch.float32)
    return None


def state_arguments(states: Tensor, batch: Batch) -> dict[str, Any]:
    return {
        "states": states,
        "state_stride": states.stride(0),
        "positions": batch.positions,
        "rows": batch.rows,
        "tentative": batch.tentative,
        "tokens": len(batch.rows),
    }


def conv(x: Tensor, layer: Conv, states: Tensor, batch: Batch) -> Tensor:
    taps, channels = layer.weight.shape
    out = x.new_empty(x.shape)
    for target in out, None:
        recurrent.conv[len(x), triton.cdiv(channels, CHANNELS_PER_PROGRAM)](
            x=x,
            weight=layer.weight,
            bias=layer.bias,
            out=target,
            x_stride=row_stride(x),
            channels=channels,
            PAST=taps - 1,
            HAS_SILU=layer.has_silu,
            BLOCK=CHANNELS_PER_PROGRAM,
            **state_arguments(states, batch),
        )
    return out


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    beta: Tensor | None,
    layer: Recurrence,
    states: Tensor,
    batch: Batch,
) -> Tensor:
    out = v.new_empty(v.shape)
    value_blocks = triton.cdiv(layer.value_dim, STATE_COLUMNS_PER_PROGRAM)
    min_step, max_step = layer.step_limits
    recurrent.recurrence[len(q), layer.num_heads, value_blocks](
        q=q,
        k=k,
        v=v,
        dt=dt,
        beta=beta,
        out=out,
        decay_rates=layer.decay_rates,
        dt_bias=layer.dt_bias,
        skip=layer.skip,
        q_stride=row_stride(q),
        k_stride=row_stride(k),
        v_stride=row_stride(v),
        dt_stride=row_stride(dt),
        beta_stride=row_stride(beta),
        min_step=float(min_step),
        max_step=float(max_step),
        HEADS=layer.num_heads,
        KEY_HEADS=layer.num_key_heads,
        KEY_DIM=layer.key_dim,
        VALUE_DIM=layer.value_dim,
        BLOCK_K=block_for(layer.key_dim),
        BLOCK_V=STATE_COLUMNS_PER_PROGRAM,
        **state_arguments(states, batch),
    )
    return out
