"""Paged attention over a ragged batch. A block of the cache is [K or V, KV head, slot, dim].

Keys are taken in spans of a fixed size at absolute positions, and the spans' results are merged in
order. One program may do all of that, or several may share the spans: the arithmetic is the same.
"""

import triton
import triton.language as tl

NOTHING = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that differences are too


@triton.jit
def merge(
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    span_top: tl.tensor,
    span_total: tl.tensor,
    span_out: tl.tensor,
) -> tuple[tl.tensor, ...]:
    new_top = tl.maximum(top, span_top)
    old, new = tl.exp2(top - new_top), tl.exp2(span_top - new_top)
    out = tl.fma(out, old[:, None], span_out * new[:, None])
    return new_top, tl.fma(total, old, span_total * new), out


@triton.jit(do_not_specialize=["tokens"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    tokens: tl.tensor,
    max_blocks: tl.tensor,
    max_spans: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: tokens, KV heads, sharers of the spans. With `parts`, `gather_spans` must follow.

    A tile is a run of one request's tokens, with all query heads of one KV head. The program of its
    first token computes it and the others leave, so the host need not describe the batch.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    RUN: tl.constexpr = BLOCK_M // GROUP
    # The last tokens have the most keys, so they start first.
    first, kv_head = tokens - 1 - tl.program_id(0), tl.program_id(1)
    row, start = tl.load(rows + first), tl.load(positions + first)
    if (start % RUN != 0) & (tl.load(rows + first - 1, first > 0, -1) == row):
        return

    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    # A query's place in its tile follows from its position, however the request was chunked.
    position = start // RUN * RUN + m // GROUP
    token = first + position - start
    live = (token >= first) & (token < tokens) & (m < RUN * GROUP)
    live &= tl.load(rows + token, live, -1) == row
    live &= tl.load(positions + token, live, -1) == position
    begin, end = tl.maximum(start - window + 1, 0), tl.max(tl.where(live, position, 0)) + 1
    head = kv_head * GROUP + m % GROUP
    in_dim = d[None, :] < DIM
    source = (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + d[None, :]
    q = tl.load(qkv + source, live[:, None] & in_dim, 0.0)
    query = token.to(tl.int64) * HEADS + head
    table = block_tables + row.to(tl.int64) * max_blocks

    top = tl.full([BLOCK_M], NOTHING, tl.float32)
    total, result = tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for span in range(begin // SPAN + tl.program_id(2), tl.cdiv(end, SPAN), tl.num_programs(2)):
        span_top = tl.full([BLOCK_M], NOTHING, tl.float32)
        span_total = tl.zeros([BLOCK_M], tl.float32)
        span_out = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        low = tl.maximum(span * SPAN, begin // BLOCK_N * BLOCK_N)
        for base in range(low, tl.minimum((span + 1) * SPAN, end), BLOCK_N):
            n = base + tl.arange(0, BLOCK_N)
            block = tl.load(table + n // PAGE, n < end, 0).to(tl.int64)
            slot = (block * 2 * KV_HEADS + kv_head) * PAGE + n % PAGE
            keys = cache + slot[:, None] * DIM + d[None, :]
            written = (n < end)[:, None] & in_dim
            k = tl.load(keys, written, 0.0).to(q.dtype)
            v = tl.load(keys + KV_HEADS * PAGE * DIM, written, 0.0).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            age = position[:, None] - n[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            new_top = tl.maximum(span_top, tl.max(scores, 1))
            kept, p = tl.exp2(span_top - new_top), tl.exp2(scores - new_top[:, None])
            span_top, span_total = new_top, span_total * kept + tl.sum(p, 1)
            span_out = tl.dot(p.to(q.dtype), v, span_out * kept[:, None], input_precision="ieee")
        if parts is None:
            top, total, result = merge(top, total, result, span_top, span_total, span_out)
        else:
            part = parts + (query * max_spans + span) * (DIM + 2)
            tl.store(part[:, None] + d[None, :], span_out, live[:, None] & in_dim)
            tl.store(part + DIM, span_top, live)
            tl.store(part + DIM + 1, span_total, live)
    if parts is None:
        result /= tl.where(live, total, 1.0)[:, None]
        target = out + query[:, None] * DIM + d[None, :]
        tl.store(target, result.to(out.dtype.element_ty), live[:, None] & in_dim)


@triton.jit
def gather_spans(
    parts: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    max_spans: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Grid: tokens, head blocks."""
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)
    live, query = head < HEADS, token * HEADS + head
    inside = live[:, None] & (d[None, :] < DIM)
    position = tl.load(positions + token)
    top = tl.full([BLOCK_H], NOTHING, tl.float32)
    total, result = tl.zeros([BLOCK_H], tl.float32), tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for span in range(tl.maximum(position - window + 1, 0) // SPAN, position // SPAN + 1):
        part = parts + (query * max_spans + span) * (DIM + 2)
        span_top, span_total = tl.load(part + DIM, live, 0.0), tl.load(part + DIM + 1, live, 1.0)
        span_out = tl.load(part[:, None] + d[None, :], inside, 0.0)
        top, total, result = merge(top, total, result, span_top, span_total, span_out)
    result /= total[:, None]
    tl.store(out + query[:, None] * DIM + d[None, :], result.to(out.dtype.element_ty), inside)
