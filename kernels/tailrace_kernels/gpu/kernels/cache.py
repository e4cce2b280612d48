"""Prepares Q, K and V for attention: their norms, RoPE, and the write to the KV cache."""

import triton
import triton.language as tl

from tailrace_kernels import params
from tailrace_kernels.gpu.launch import wait_for_inputs

MROPE_AXES = tl.constexpr(params.MROPE_AXES)


@triton.jit
def load_heads(
    heads: tl.tensor,
    is_head: tl.tensor,
    norm: tl.tensor,
    rope: tl.tensor,
    axes: tl.tensor,
    offsets: tl.tensor,
    position: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    NORM_DIM: tl.constexpr,
    ROPE_START: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Return the heads that a column of pointers names, normalized and rotated, in float32."""
    d = tl.arange(0, BLOCK_D)[None, :]
    x = tl.load(heads + d, is_head & (d < DIM), 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(tl.where(d < NORM_DIM, x * x, 0.0), 1) / NORM_DIM + eps)[:, None]
        x *= tl.where(d < NORM_DIM, scale * tl.load(norm + d, d < NORM_DIM, 0.0), 1.0)
    if rope is not None:
        is_second = d >= ROPE_START + ROPE_DIM // 2
        partner = tl.where(is_second, d - ROPE_DIM // 2, d + ROPE_DIM // 2)
        angle = tl.minimum(d, partner) - ROPE_START
        rotates = (angle >= 0) & (angle < ANGLES)
        other = tl.load(heads + partner, is_head & rotates, 0.0).to(tl.float32)
        if norm is not None:
            covered = rotates & (partner < NORM_DIM)
            other *= tl.where(covered, scale * tl.load(norm + partner, covered, 0.0), 1.0)
        row = position
        if axes is not None:
            row = position + tl.load(offsets + tl.load(axes + angle, rotates, 0))
        cos = tl.load(rope + row * 2 * ANGLES + angle, rotates, 1.0)
        sin = tl.load(rope + row * 2 * ANGLES + ANGLES + angle, rotates, 0.0)
        x = x * cos + tl.where(is_second, other, -other) * sin
    return x


@triton.jit(do_not_specialize=["max_blocks"], do_not_specialize_on_alignment=["positions", "rows"])
def rope_and_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_out: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    rope: tl.tensor,
    rope_axes: tl.tensor,
    rope_offsets: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    v_norm: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    block_stride: tl.tensor,
    max_blocks: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROPE_START: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_MAX: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write Q to `q_out`, and K and V, which may be None, to the cache.

    Grid: (tokens, blocks of query heads). The first blocks also take the KV heads.
    """
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    first_head = tl.program_id(1) * BLOCK_H
    head = (first_head + tl.arange(0, BLOCK_H))[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(positions + token).to(tl.int64)
    offsets = None
    if rope_offsets is not None:
        offsets = rope_offsets + token * MROPE_AXES

    source = q + token * q_stride + head * DIM
    queries = load_heads(
        source, head < HEADS, q_norm, rope, rope_axes, offsets, position, eps,
        DIM, DIM, ROPE_START, ROPE_DIM, ANGLES, BLOCK_D,
    )  # fmt: skip
    q_target = q_out + (token * HEADS + head) * DIM + d
    tl.store(q_target, queries.to(q_out.dtype.element_ty), (head < HEADS) & (d < DIM))
    if first_head >= KV_HEADS:
        return

    table = block_tables + tl.load(rows + token).to(tl.int64) * max_blocks
    block = cache + tl.load(table + position // BLOCK_SIZE).to(tl.int64) * block_stride
    target = block + (head * BLOCK_SIZE + position % BLOCK_SIZE) * DIM + d
    inside = (head < KV_HEADS) & (d < DIM)
    if k is not None:
        keys = load_heads(
            k + token * k_stride + head * DIM, head < KV_HEADS, k_norm,
            rope, rope_axes, offsets, position, eps,
            DIM, VALUE_DIM, ROPE_START, ROPE_DIM, ANGLES, BLOCK_D,
        )  # fmt: skip
        # An infinity in the cache would turn attention into NaN.
        tl.store(target, tl.clamp(keys, -CACHE_MAX, CACHE_MAX).to(cache.dtype.element_ty), inside)
    if v is not None:
        values = load_heads(
            v + token * v_stride + head * DIM, head < KV_HEADS, v_norm,
            None, None, None, position, eps,
            DIM, DIM, 0, 0, 0, BLOCK_D,
        )  # fmt: skip
        values = tl.clamp(values, -CACHE_MAX, CACHE_MAX).to(cache.dtype.element_ty)
        tl.store(target + KV_HEADS * BLOCK_SIZE * DIM, values, inside)
