"""A mixture of experts, with no atomics and no wait for the host.

A slot is one of a token's choices: slot `token * top_k + c` is its c-th best expert. Each product
writes a slot's result to the slot's own row, and `combine` adds a token's rows in that order.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.kernels.matmul import multiply_tile
from tailrace_kernels.gpu.kernels.quantized import Tables
from tailrace_kernels.gpu.launch import wait_for_inputs


@triton.jit
def best_index(merits: tl.tensor, index: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """Return the lowest allowed index of those with the highest merit. NaN counts as the least."""
    merits = tl.where(allowed & (merits == merits), merits, float("-inf"))
    return tl.min(tl.where(allowed & (merits == tl.max(merits)), index, 2**30))


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    """Give each slot its expert and its weight, as `Routing` says. Grid: (tokens)."""
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK_E)
    allowed = expert < EXPERTS
    merits = tl.load(logits + token * EXPERTS + expert, allowed, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(merits)
        merits = scores
        if bias is not None:
            merits += tl.load(bias + expert, allowed, 0.0)
    else:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)

    if TOP_GROUPS < GROUPS:
        group = expert // (EXPERTS // GROUPS)
        group_merits = tl.zeros([BLOCK_E], tl.float32)  # each expert holds that of its group
        for each in range(GROUPS):
            best_two = expert == best_index(merits, expert, group == each)
            best_two |= expert == best_index(merits, expert, (group == each) & ~best_two)
            group_merit = tl.sum(tl.where(best_two, merits, 0.0))
            group_merits = tl.where(group == each, group_merit, group_merits)
        passed_over = allowed
        for _ in range(TOP_GROUPS):
            passed_over &= group != best_index(group_merits, group, passed_over)
        allowed &= ~passed_over

    choice = tl.full([BLOCK_E], TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = expert == best_index(merits, expert, allowed & (choice == TOP_K))
        choice = tl.where(is_best, rank, choice)
    is_chosen = choice < TOP_K
    if RENORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + expert, is_chosen, 0.0)
    tl.store(ids + token * TOP_K + choice, expert, is_chosen)
    tl.store(weights + token * TOP_K + choice, scores, is_chosen)


@triton.jit
def grouped_matmul(
    x: tl.tensor,
    weight: tl.tensor,
    tables: Tables,
    bias: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply each slot's row of `x` by its expert's matrix. Grid: (tiles, output blocks).

    `slots` is sorted by expert, and an expert's slots begin at its entry of `starts`. They fill
    tiles of their own. The grid has the most tiles that there could be, and the spare ones return.
    """
    wait_for_inputs()
    each = tl.arange(0, BLOCK_E)
    counts = tl.load(starts + each + 1, each < EXPERTS, 0) - tl.load(
        starts + each, each < EXPERTS, 0
    )
    tiles = tl.cdiv(counts, BLOCK_M)
    is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    own_tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0))
    place = tl.load(starts + expert) + own_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    in_m = place < tl.load(starts + expert + 1)
    slot = tl.load(slots + place, in_m, 0)
    multiply_tile(
        x + slot // SLOTS_PER_ROW * inputs, out + slot * outputs, in_m,
        weight, tables, bias, expert, 0, tl.cdiv(inputs, BLOCK_K),
        outputs, inputs, BITS, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip


@triton.jit
def combine(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up each token's slots by their weights. Grid: (tokens, column blocks)."""
    wait_for_inputs()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        result = tl.load(results + slot * width + columns, columns < width, 0.0)
        total += tl.load(weights + slot) * result.to(tl.float32)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), columns < width)
