"""Temperature, min-p, top-k, top-p and the draw, with no sort."""

import triton
import triton.language as tl

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)
ONE_AS_BITS = tl.constexpr(0x3F800000)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    x = (x ^ x >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ x >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ x >> 31


@triton.jit
def measure_above(
    weights: tl.tensor, vocab: tl.tensor, floor: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The number of weights at or above `floor`, or their sum."""
    sums = tl.zeros([BLOCK], tl.float32)
    for base in range(0, vocab, BLOCK):
        ids = base + tl.arange(0, BLOCK)
        w = tl.load(weights + ids, ids < vocab, -1.0)
        sums += tl.where(w >= floor, 1.0 if COUNT else w, 0.0)
    return tl.sum(sums)


@triton.jit
def raise_floor(
    weights: tl.tensor,
    vocab: tl.tensor,
    floor: tl.tensor,
    target: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps `target`, by bisection: positive floats order as their bits."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full([], ONE_AS_BITS, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        kept = measure_above(weights, vocab, middle.to(tl.float32, bitcast=True), COUNT, BLOCK)
        low, high = (
            tl.where(kept >= target, middle, low),
            tl.where(kept >= target, high, middle - 1),
        )
    return low.to(tl.float32, bitcast=True)


@triton.jit
def keep_best(
    best: tl.tensor, best_ids: tl.tensor, scores: tl.tensor, ids: tl.tensor
) -> tuple[tl.tensor, ...]:
    better = scores > best
    return tl.where(better, scores, best), tl.where(better, ids, best_ids)


@triton.jit
def lowest_id_of_best(best: tl.tensor, best_ids: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), best_ids, vocab - 1))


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
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows of logits. `weights` is scratch space of their shape."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * vocab
    weights += index * vocab
    row = tl.load(rows + index)
    best, best_ids = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for base in range(0, vocab, BLOCK):
        ids = base + tl.arange(0, BLOCK)
        scores = tl.load(logits + ids, ids < vocab, float("-inf"))
        best, best_ids = keep_best(best, best_ids, scores, ids)

    temperature = tl.load(temperatures + row)
    if temperature > 0:
        top = tl.max(best)
        for base in range(0, vocab, BLOCK):
            ids = base + tl.arange(0, BLOCK)
            scores = tl.load(logits + ids, ids < vocab, float("-inf"))
            tl.store(weights + ids, tl.exp((scores - top) / temperature), ids < vocab)
        tl.debug_barrier()  # a thread may read weights that another wrote
        floor, top_k, top_p = tl.load(min_ps + row), tl.load(top_ks + row), tl.load(top_ps + row)
        if top_k > 0:
            floor = raise_floor(weights, vocab, floor, top_k.to(tl.float32), True, BLOCK)
        if top_p < 1:
            target = top_p * measure_above(weights, vocab, floor, False, BLOCK)
            floor = raise_floor(weights, vocab, floor, target, False, BLOCK)

        # An exponential race: the highest weight / -log(1 - u) wins.
        golden = tl.full([], GOLDEN, tl.uint64)
        seed = tl.load(seeds + row).to(tl.uint64, bitcast=True)
        key = mix(mix(seed) + golden * (tl.load(positions + index) + 1).to(tl.uint64))
        best = tl.zeros([BLOCK], tl.float32)
        for base in range(0, vocab, BLOCK):
            ids = base + tl.arange(0, BLOCK)
            w = tl.load(weights + ids, ids < vocab, 0.0)
            bits = mix(key + golden * (ids + 1).to(tl.uint64)) >> 12
            u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
            # Winners have small u, where 1 - u would lose their digits.
            noise = tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
            best, best_ids = keep_best(best, best_ids, tl.where(w >= floor, w / noise, 0.0), ids)
    tl.store(out + index, lowest_id_of_best(best, best_ids, vocab))
