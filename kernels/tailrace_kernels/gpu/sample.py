"""Sampling with temperature, min-p, top-k and top-p, without sorting.

A token's weight is its probability divided by the largest one. Each filter raises a floor, and
tokens whose weight is below the floor are left out of the draw.
"""

import triton
import triton.language as tl

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)  # SplitMix64's increment
ONE_AS_BITS = tl.constexpr(0x3F800000)  # the largest weight


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    x = (x ^ x >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ x >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ x >> 31


@triton.jit
def measure_above(
    weights: tl.tensor,
    vocab_size: tl.tensor,
    floor: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Measure the weights at or above `floor`: their number if COUNT, else their sum."""
    sums = tl.zeros([BLOCK], tl.float32)
    for base in range(0, vocab_size, BLOCK):
        ids = base + tl.arange(0, BLOCK)
        w = tl.load(weights + ids, ids < vocab_size, -1.0)
        sums += tl.where(w >= floor, 1.0 if COUNT else w, 0.0)
    return tl.sum(sums)


@triton.jit
def raise_floor(
    weights: tl.tensor,
    vocab_size: tl.tensor,
    floor: tl.tensor,
    target: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest floor at which `measure_above` still reaches `target`.

    It bisects the bit patterns, which for positive floats have the same order as the values.
    """
    low = floor.to(tl.int32, bitcast=True)
    high = tl.full([], ONE_AS_BITS, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        kept = measure_above(weights, vocab_size, middle.to(tl.float32, bitcast=True), COUNT, BLOCK)
        low = tl.where(kept >= target, middle, low)
        high = tl.where(kept >= target, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def keep_best(
    best: tl.tensor, best_ids: tl.tensor, scores: tl.tensor, ids: tl.tensor
) -> tuple[tl.tensor, ...]:
    better = scores > best
    return tl.where(better, scores, best), tl.where(better, ids, best_ids)


@triton.jit
def lowest_id_of_best(best: tl.tensor, best_ids: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), best_ids, vocab_size - 1))


@triton.jit
def sample(
    logits: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    seeds: tl.tensor,
    out: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (rows of logits). `weights` is scratch space with the shape of `logits`."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * vocab_size
    weights += index * vocab_size
    row = tl.load(rows + index)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_ids = tl.zeros([BLOCK], tl.int32)
    for base in range(0, vocab_size, BLOCK):
        ids = base + tl.arange(0, BLOCK)
        scores = tl.load(logits + ids, ids < vocab_size, float("-inf"))
        best, best_ids = keep_best(best, best_ids, scores, ids)

    temperature = tl.load(temperatures + row)
    if temperature > 0:
        top = tl.max(best)
        for base in range(0, vocab_size, BLOCK):
            ids = base + tl.arange(0, BLOCK)
            scores = tl.load(logits + ids, ids < vocab_size, float("-inf"))
            tl.store(weights + ids, tl.exp((scores - top) / temperature), ids < vocab_size)
        tl.debug_barrier()  # a thread may read weights that another wrote
        floor = tl.load(min_ps + row)
        top_k = tl.load(top_ks + row)
        top_p = tl.load(top_ps + row)
        if top_k > 0:
            floor = raise_floor(weights, vocab_size, floor, top_k.to(tl.float32), True, BLOCK)
        if top_p < 1:
            target = top_p * measure_above(weights, vocab_size, floor, False, BLOCK)
            floor = raise_floor(weights, vocab_size, floor, target, False, BLOCK)

        # The token with the highest weight / -log(1 - u) is a draw in proportion to the weights, if
        # each u is uniform in (0, 1). Here u is a hash of the seed, the position and the token id.
        golden = tl.full([], GOLDEN, tl.uint64)
        seed = tl.load(seeds + row).to(tl.uint64, bitcast=True)
        key = mix(mix(seed) + golden * (tl.load(positions + index) + 1).to(tl.uint64))
        best = tl.zeros([BLOCK], tl.float32)
        for base in range(0, vocab_size, BLOCK):
            ids = base + tl.arange(0, BLOCK)
            w = tl.load(weights + ids, ids < vocab_size, 0.0)
            bits = mix(key + golden * (ids + 1).to(tl.uint64)) >> 12
            u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
            # Winners have a small u, whose digits 1 - u would lose, so a series is used there.
            noise = tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
            best, best_ids = keep_best(best, best_ids, tl.where(w >= floor, w / noise, 0.0), ids)
    tl.store(out + index, lowest_id_of_best(best, best_ids, vocab_size))
