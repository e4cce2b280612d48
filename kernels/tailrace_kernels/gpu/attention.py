"""Paged attention over a ragged batch. A block of the cache is [K or V, KV head, slot, dim].

A latent cache has only keys. Their first VALUE_DIM dims are the values, and the rest is the tail.

Keys are read in spans, which have a fixed size and start at absolute positions. The spans' results
are merged in order. One program may compute all of a query's spans. With split-KV, several programs
divide them, and `merge_spans` merges their partial results. Both ways do the same arithmetic.

A softmax in progress is three values: the largest score (`top`), the sum of the weights (`total`),
and the weighted sum of the values. Scores are in base 2.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.rows import tanh

NOTHING = tl.constexpr(-1e30)  # the maximum of no scores; -inf would make differences NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def first_softmax(sinks: tl.tensor, head: tl.tensor, is_query: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the top and the total before any span: those of no score, or of the head's sink."""
    top = tl.full(head.shape, NOTHING, tl.float32)
    total = tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        top = tl.load(sinks + head, is_query, 0.0) * LOG2_E
        total += 1
    return top, total


@triton.jit
def merge(
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    span_top: tl.tensor,
    span_total: tl.tensor,
    span_out: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Merge one span's softmax into that of the spans before it."""
    new_top = tl.maximum(top, span_top)
    old = tl.exp2(top - new_top)
    new = tl.exp2(span_top - new_top)
    out = tl.fma(out, old[:, None], span_out * new[:, None])
    return new_top, tl.fma(total, old, span_total * new), out


@triton.jit(do_not_specialize=["tokens"])
def attend(
    q: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    block_tables: tl.tensor,
    tokens: tl.tensor,
    block_stride: tl.tensor,
    max_blocks: tl.tensor,
    max_spans: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    """Grid: (tokens, tiles of heads, KV splits). If `parts` is given, `merge_spans` must run next.

    A tile is up to TILE_TOKENS adjacent tokens of one request, with as many query heads of one KV
    head as fit. The program of the tile's first token computes it, and the other tokens' programs
    return at once. So the host does not have to say where requests begin.

    `parts` is [tokens, heads, max_spans, VALUE_DIM + 2]: a span's weighted values, top and total.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HEAD_TILES: tl.constexpr = (GROUP + BLOCK_M - 1) // BLOCK_M
    TILE_HEADS: tl.constexpr = (GROUP + HEAD_TILES - 1) // HEAD_TILES
    TILE_TOKENS: tl.constexpr = BLOCK_M // TILE_HEADS
    # The last tokens have the most keys, so they are launched first.
    first = tokens - 1 - tl.program_id(0)
    kv_head = tl.program_id(1) // HEAD_TILES
    row = tl.load(rows + first)
    start = tl.load(positions + first)
    if (start % TILE_TOKENS != 0) & (tl.load(rows + first - 1, first > 0, -1) == row):
        return

    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)
    # A query's place in its tile depends only on its position, not on how its prompt was chunked.
    position = start // TILE_TOKENS * TILE_TOKENS + m // TILE_HEADS
    token = first + position - start
    in_group = tl.program_id(1) % HEAD_TILES * TILE_HEADS + m % TILE_HEADS
    is_query = (token >= first) & (token < tokens)
    is_query &= (m < TILE_TOKENS * TILE_HEADS) & (in_group < GROUP)
    is_query &= tl.load(rows + token, is_query, -1) == row
    is_query &= tl.load(positions + token, is_query, -1) == position
    begin = tl.maximum(start - window + 1, 0)
    end = tl.max(tl.where(is_query, position, 0)) + 1
    head = kv_head * GROUP + in_group
    query = token.to(tl.int64) * HEADS + head
    in_dim = d[None, :] < VALUE_DIM
    queries = tl.load(q + query[:, None] * DIM + d[None, :], is_query[:, None] & in_dim, 0.0)
    if BLOCK_TAIL:
        tail = VALUE_DIM + tl.arange(0, BLOCK_TAIL)[None, :]
        query_tails = tl.load(
            q + query[:, None] * DIM + tail, is_query[:, None] & (tail < DIM), 0.0
        )
    table = block_tables + row.to(tl.int64) * max_blocks

    top, total = first_softmax(sinks, head, is_query)
    result = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for span in range(begin // SPAN + tl.program_id(2), tl.cdiv(end, SPAN), tl.num_programs(2)):
        span_top = tl.full([BLOCK_M], NOTHING, tl.float32)
        span_total = tl.zeros([BLOCK_M], tl.float32)
        span_out = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        low = tl.maximum(span * SPAN, begin // BLOCK_N * BLOCK_N)
        for base in range(low, tl.minimum((span + 1) * SPAN, end), BLOCK_N):
            n = base + tl.arange(0, BLOCK_N)
            block = tl.load(table + n // BLOCK_SIZE, n < end, 0).to(tl.int64)
            slot = kv_head * BLOCK_SIZE + n % BLOCK_SIZE
            keys = (cache + block * block_stride + slot * DIM)[:, None]
            written = (n < end)[:, None]
            k = tl.load(keys + d[None, :], written & in_dim, 0.0).to(queries.dtype)
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
            if BLOCK_TAIL:
                key_tails = tl.load(keys + tail, written & (tail < DIM), 0.0).to(queries.dtype)
                scores = tl.dot(query_tails, tl.trans(key_tails), scores, input_precision="ieee")
                v = k
            else:
                values = keys + KV_HEADS * BLOCK_SIZE * DIM
                v = tl.load(values + d[None, :], written & in_dim, 0.0).to(queries.dtype)
            scores *= scale
            if soft_cap is not None:
                scores = soft_cap * tanh(scores / soft_cap)
            age = position[:, None] - n[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            new_top = tl.maximum(span_top, tl.max(scores, 1))
            rescale = tl.exp2(span_top - new_top)
            p = tl.exp2(scores - new_top[:, None])
            span_top = new_top
            span_total = span_total * rescale + tl.sum(p, 1)
            span_out = tl.dot(p.to(v.dtype), v, span_out * rescale[:, None], input_precision="ieee")
        if parts is None:
            top, total, result = merge(top, total, result, span_top, span_total, span_out)
        else:
            part = parts + (query * max_spans + span) * (VALUE_DIM + 2)
            tl.store(part[:, None] + d[None, :], span_out, is_query[:, None] & in_dim)
            tl.store(part + VALUE_DIM, span_top, is_query)
            tl.store(part + VALUE_DIM + 1, span_total, is_query)
    if parts is None:
        result /= tl.where(is_query, total, 1.0)[:, None]
        target = out + query[:, None] * VALUE_DIM + d[None, :]
        tl.store(target, result.to(out.dtype.element_ty), is_query[:, None] & in_dim)


@triton.jit
def merge_spans(
    parts: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    max_spans: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Merge the `parts` that `attend` wrote. Grid: (tokens, head blocks)."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    d = tl.arange(0, BLOCK_D)
    is_query = head < HEADS
    query = token * HEADS + head
    inside = is_query[:, None] & (d[None, :] < VALUE_DIM)
    position = tl.load(positions + token)
    top, total = first_softmax(sinks, head, is_query)
    result = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for span in range(tl.maximum(position - window + 1, 0) // SPAN, position // SPAN + 1):
        part = parts + (query * max_spans + span) * (VALUE_DIM + 2)
        span_top = tl.load(part + VALUE_DIM, is_query, 0.0)
        span_total = tl.load(part + VALUE_DIM + 1, is_query, 1.0)
        span_out = tl.load(part[:, None] + d[None, :], inside, 0.0)
        top, total, result = merge(top, total, result, span_top, span_total, span_out)
    result /= total[:, None]
    tl.store(out + query[:, None] * VALUE_DIM + d[None, :], result.to(out.dtype.element_ty), inside)
