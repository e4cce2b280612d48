"""Paged attention over a ragged batch. A block of the cache is [K or V, KV head, slot, dim].

A latent cache has only keys. Their first VALUE_DIM dims are the values, and the rest is the tail.

A tile is up to TILE_TOKENS adjacent tokens of one request, with TILE_HEADS query heads of one KV
head. The host's work list gives each program a tile and a range of keys. If that range is only a
piece of the tile's keys, the program writes a partial result, and `merge_parts` joins those.

A softmax in progress is three values: the largest score (`top`), the sum of the weights (`total`),
and the weighted sum of the values. Scores are in base 2.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu import work_lists
from tailrace_kernels.gpu.kernels.rows import tanh
from tailrace_kernels.gpu.launch import wait_for_inputs

NOTHING = tl.constexpr(-1e30)  # the maximum of no scores; -inf would make differences NaN
LOG2_E = tl.constexpr(1.4426950408889634)

FIRST_TOKEN = tl.constexpr(work_lists.FIRST_TOKEN)
ROW = tl.constexpr(work_lists.ROW)
START = tl.constexpr(work_lists.START)
SIZE = tl.constexpr(work_lists.SIZE)
BEGIN = tl.constexpr(work_lists.BEGIN)
END = tl.constexpr(work_lists.END)
PART = tl.constexpr(work_lists.PART)
NUM_PARTS = tl.constexpr(work_lists.NUM_PARTS)
ITEM_WIDTH = tl.constexpr(work_lists.ITEM_WIDTH)


@triton.jit
def find_queries(
    item: tl.tensor,
    head_tile: tl.tensor,
    m: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the position, head and index in Q of rows `m` of a tile, and which are in use."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TILES_PER_GROUP: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    start = tl.load(item + START)
    # A query's place in its tile depends only on its position, not on how its prompt was chunked.
    position = start // TILE_TOKENS * TILE_TOKENS + m // TILE_HEADS
    in_group = head_tile % TILES_PER_GROUP * TILE_HEADS + m % TILE_HEADS
    is_query = (position >= start) & (position < start + tl.load(item + SIZE)) & (in_group < GROUP)
    head = head_tile // TILES_PER_GROUP * GROUP + in_group
    token = tl.load(item + FIRST_TOKEN) + position - start
    return position, head, token.to(tl.int64) * HEADS + head, is_query


@triton.jit
def empty_softmax(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    top = tl.full([BLOCK_M], NOTHING, tl.float32)
    return top, tl.zeros([BLOCK_M], tl.float32), tl.zeros([BLOCK_M, BLOCK_D], tl.float32)


@triton.jit
def merge(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Merge the softmax of some keys into that of the keys before them."""
    new_top = tl.maximum(top, next_top)
    old = tl.exp2(top - new_top)
    new = tl.exp2(next_top - new_top)
    sums = tl.fma(sums, old[:, None], next_sums * new[:, None])
    return new_top, tl.fma(total, old, next_total * new), sums


@triton.jit
def store_output(
    out: tl.tensor,
    sinks: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    head: tl.tensor,
    query: tl.tensor,
    is_query: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    if sinks is not None:
        total += tl.exp2(tl.fma(tl.load(sinks + head, is_query, 0.0), LOG2_E, -top))
    result = sums * (1 / tl.where(is_query, total, 1.0))[:, None]
    d = tl.arange(0, sums.shape[1])[None, :]
    inside = is_query[:, None] & (d < VALUE_DIM)
    tl.store(out + query[:, None] * VALUE_DIM + d, result.to(out.dtype.element_ty), inside)


@triton.jit
def attend_keys(
    queries: tl.tensor,
    query_tails: tl.tensor,
    position: tl.tensor,
    ahead: tl.tensor,
    behind: tl.tensor,
    item: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    block_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKS_ONLY_EDGES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the softmax of a tile's queries over the keys from `begin` to `end`."""
    d = tl.arange(0, queries.shape[1])[None, :]
    # Every query of the tile sees the keys from `seen_from` to `seen_to`, both included.
    seen_to = tl.load(item + START)
    seen_from = seen_to + tl.load(item + SIZE) - window
    top, total, sums = empty_softmax(queries.shape[0], queries.shape[1])
    for base in range(begin // BLOCK_N * BLOCK_N, end, BLOCK_N):
        n = tl.multiple_of(base, BLOCK_N) + tl.arange(0, BLOCK_N)
        block = tl.load(block_table + n // BLOCK_SIZE, n < end, 0).to(tl.int64)
        keys = (head_cache + block * block_stride + n % BLOCK_SIZE * DIM)[:, None]
        is_key = ((n >= begin) & (n < end))[:, None]
        k = tl.load(keys + d, is_key & (d < VALUE_DIM), 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        if query_tails is None:
            values = keys + KV_HEADS * BLOCK_SIZE * DIM
            v = tl.load(values + d, is_key & (d < VALUE_DIM), 0.0).to(queries.dtype)
        else:
            tail = VALUE_DIM + tl.arange(0, query_tails.shape[1])[None, :]
            key_tails = tl.load(keys + tail, is_key & (tail < DIM), 0.0).to(queries.dtype)
            scores = tl.dot(query_tails, tl.trans(key_tails), scores, input_precision="ieee")
            v = k
        factor = scale  # it is applied last, where it costs no instruction of its own
        if soft_cap is not None:
            scores = tanh(scores * (scale / soft_cap))
            factor = soft_cap
        if not MASKS_ONLY_EDGES or (base < seen_from) | (base + BLOCK_N - 1 > seen_to):
            age = position[:, None] - n[None, :]
            is_known = age >= 0 if ahead is None else age >= -ahead[:, None]
            is_near = age < window
            if behind is not None:
                is_near |= age <= behind[:, None]
            scores = tl.where(is_known & is_near, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * factor)
        rescale = tl.exp2(top - new_top)
        p = tl.exp2(tl.fma(scores, factor, -new_top[:, None]))
        top = new_top
        total = total * rescale + tl.sum(p, 1)
        sums = tl.dot(p.to(v.dtype), v, sums * rescale[:, None], input_precision="ieee")
    return top, total, sums


@triton.jit(do_not_specialize=["max_blocks", "window"], do_not_specialize_on_alignment=["items"])
def attend(
    q: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    part_sums: tl.tensor,
    part_totals: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    num_ahead: tl.tensor,
    num_behind: tl.tensor,
    block_tables: tl.tensor,
    block_stride: tl.tensor,
    max_blocks: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_TILES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    FIXED_SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    MASKS_ONLY_EDGES: tl.constexpr,
) -> None:
    """Grid: (work items * tiles of heads).

    With a FIXED_SPAN, the softmax of each span of so many keys is computed alone and then merged.
    That is what `merge_parts` does with pieces of one span, so splitting changes no bit.

    `part_sums` is [parts, tiles of heads, BLOCK_M, BLOCK_D]. `part_totals` has the top and the
    total of each such row.
    """
    wait_for_inputs()
    item = items + tl.program_id(0) // HEAD_TILES * ITEM_WIDTH
    head_tile = tl.program_id(0) % HEAD_TILES
    if tl.load(item + SIZE) == 0:
        return
    m = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    position, head, query, is_query = find_queries(
        item, head_tile, m, HEADS, KV_HEADS, TILE_HEADS, TILE_TOKENS
    )
    q_rows = q + query[:, None] * DIM
    queries = tl.load(q_rows + d, is_query[:, None] & (d < VALUE_DIM), 0.0)
    query_tails = None
    if BLOCK_TAIL:
        tail = VALUE_DIM + tl.arange(0, BLOCK_TAIL)[None, :]
        query_tails = tl.load(q_rows + tail, is_query[:, None] & (tail < DIM), 0.0)
    ahead = None
    if num_ahead is not None:
        ahead = tl.load(num_ahead + query // HEADS, is_query, 0)
    behind = None
    if num_behind is not None:
        behind = tl.load(num_behind + query // HEADS, is_query, 0)
    head_cache = cache + head_tile // (HEAD_TILES // KV_HEADS) * BLOCK_SIZE * DIM
    block_table = block_tables + tl.load(item + ROW).to(tl.int64) * max_blocks
    begin = tl.load(item + BEGIN)
    end = tl.load(item + END)

    if FIXED_SPAN:
        top, total, sums = empty_softmax(BLOCK_M, BLOCK_D)
        for base in range(begin // FIXED_SPAN * FIXED_SPAN, end, FIXED_SPAN):
            span_top, span_total, span_sums = attend_keys(
                queries, query_tails, position, ahead, behind, item,
                tl.maximum(begin, base), tl.minimum(end, base + FIXED_SPAN),
                head_cache, block_table, block_stride, window, scale, soft_cap,
                KV_HEADS, DIM, VALUE_DIM, BLOCK_SIZE, BLOCK_N, MASKS_ONLY_EDGES,
            )  # fmt: skip
            top, total, sums = merge(top, total, sums, span_top, span_total, span_sums)
    else:
        top, total, sums = attend_keys(
            queries, query_tails, position, ahead, behind, item, begin, end,
            head_cache, block_table, block_stride, window, scale, soft_cap,
            KV_HEADS, DIM, VALUE_DIM, BLOCK_SIZE, BLOCK_N, MASKS_ONLY_EDGES,
        )  # fmt: skip

    part = tl.load(item + PART)
    if part < 0:
        store_output(out, sinks, top, total, sums, head, query, is_query, VALUE_DIM)
    else:
        part_rows = (part * HEAD_TILES + head_tile) * BLOCK_M + m
        tl.store(part_sums + part_rows[:, None] * BLOCK_D + d, sums, is_query[:, None])
        tl.store(part_totals + part_rows * 2, top, is_query)
        tl.store(part_totals + part_rows * 2 + 1, total, is_query)


@triton.jit(do_not_specialize_on_alignment=["items"])
def merge_parts(
    out: tl.tensor,
    part_sums: tl.tensor,
    part_totals: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_TILES: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Merge each split tile's parts, in order. Grid: (tiles, tiles of heads, blocks of rows)."""
    wait_for_inputs()
    item = items + tl.program_id(0) * ITEM_WIDTH
    head_tile = tl.program_id(1)
    if tl.load(item + SIZE) == 0:
        return
    m = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    d = tl.arange(0, BLOCK_D)[None, None, :]
    _, head, query, is_query = find_queries(
        item, head_tile, m, HEADS, KV_HEADS, TILE_HEADS, TILE_TOKENS
    )
    first = tl.load(item + PART)
    end = first + tl.load(item + NUM_PARTS)
    top, total, sums = empty_softmax(BLOCK_ROWS, BLOCK_D)
    for base in tl.range(first, end, BLOCK_PARTS, num_stages=STAGES):
        part = base + tl.arange(0, BLOCK_PARTS)[:, None]
        part_rows = (part * HEAD_TILES + head_tile) * BLOCK_M + m[None, :]
        inside = (part < end) & is_query[None, :]
        all_sums = tl.load(part_sums + part_rows[:, :, None] * BLOCK_D + d, inside[:, :, None], 0.0)
        tops = tl.load(part_totals + part_rows * 2, inside, NOTHING)
        totals = tl.load(part_totals + part_rows * 2 + 1, inside, 0.0)
        next_top = tl.max(tops, 0)
        weights = tl.exp2(tops - next_top[None, :])  # exactly 1 for a block of one part
        next_sums = tl.sum(all_sums * weights[:, :, None], 0)
        top, total, sums = merge(top, total, sums, next_top, tl.sum(totals * weights, 0), next_sums)
    store_output(out, sinks, top, total, sums, head, query, is_query, VALUE_DIM)
