"""Kernels in which each program works on one token: norms, activations, RoPE and the KV write."""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    x: tl.tensor,
    add: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Ops.norm`. Grid: (tokens). `add` and `bias` may be None."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
    if add is not None:
        total = (values + tl.load(add + offsets, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(x + offsets, total, inside)
        values = total.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps) * tl.load(weight + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, width: tl.tensor, GATED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Compute SwiGLU if GATED, else GELU. Grid: (tokens, column blocks)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    source = x + token * width * (1 + GATED) + columns
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(source + width, inside, 0.0).to(tl.float32)
    else:
        values *= tl.sigmoid(1.59576912 * (values + 0.044715 * values * values * values))
    tl.store(out + token * width + columns, values.to(out.dtype.element_ty), inside)


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    max_blocks: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    CACHE_MAX: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Normalize and rotate Q and K, store Q in place, and write K and V to the cache.

    Grid: (tokens, head blocks). RoPE pairs the two halves of a head, which are `a` and `b` here.
    """
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    in_half = d < DIM // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    position = tl.load(positions + token).to(tl.int64)

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + d
    raw_a = tl.load(source, inside, 0.0).to(tl.float32)
    raw_b = tl.load(source + DIM // 2, inside, 0.0).to(tl.float32)
    a = raw_a
    b = raw_b
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + eps)[:, None]
        q_weight = tl.load(q_norm + d, in_half)
        k_weight = tl.load(k_norm + d, in_half)
        a *= scale * tl.where(is_query, q_weight, k_weight)
        q_weight = tl.load(q_norm + (d + DIM // 2), in_half)
        k_weight = tl.load(k_norm + (d + DIM // 2), in_half)
        b *= scale * tl.where(is_query, q_weight, k_weight)
    if rope is not None:
        cos = tl.load(rope + position * DIM + d, in_half)
        sin = tl.load(rope + position * DIM + DIM // 2 + d, in_half)
        rotated_a = a * cos - b * sin
        b = b * cos + a * sin
        a = rotated_a
    tl.store(source, a.to(qkv.dtype.element_ty), inside & is_query)
    tl.store(source + DIM // 2, b.to(qkv.dtype.element_ty), inside & is_query)

    table = block_tables + tl.load(rows + token).to(tl.int64) * max_blocks
    block = tl.load(table + position // BLOCK_SIZE).to(tl.int64)
    slot = (block * 2 * KV_HEADS + head - HEADS) * BLOCK_SIZE + position % BLOCK_SIZE
    target = cache + slot * DIM + d
    # An infinity in the cache would turn attention into NaN.
    a = tl.clamp(tl.where(is_value, raw_a, a), -CACHE_MAX, CACHE_MAX)
    b = tl.clamp(tl.where(is_value, raw_b, b), -CACHE_MAX, CACHE_MAX)
    tl.store(target, a.to(cache.dtype.element_ty), inside & (head >= HEADS))
    tl.store(target + DIM // 2, b.to(cache.dtype.element_ty), inside & (head >= HEADS))
