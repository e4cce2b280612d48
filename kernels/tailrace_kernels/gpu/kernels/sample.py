"""Sampling with temperature, min-p, top-k and top-p, in a few passes over the logits.

A token's weight is its probability divided by the largest one. Each filter leaves out the tokens
below some weight. The draw is a race, which the token with the highest weight / noise wins.

Top-p does not look for its cut. It runs the race, and accepts the winner if the heavier tokens hold
less than top_p of the mass. If not, only heavier tokens can be within the cut, and they race again.
A token's noise is fixed, so this finds the very token that a race within the cut would.
"""

import triton
import triton.language as tl

from tailrace_kernels.gpu.launch import wait_for_inputs

GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)  # SplitMix64's increment
ONE_AS_BITS = tl.constexpr(0x3F800000)  # the largest weight
LEAST_WEIGHT = tl.constexpr(2.0**-126)  # the smallest normal float; a banned token has less


@triton.jit(do_not_specialize_on_alignment=["logits_rows"])
def mask_logits(
    logits: tl.tensor,
    logits_rows: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compute `Ops.mask`. Grid: (masks, blocks of the vocabulary)."""
    wait_for_inputs()
    mask = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(allowed + mask * allowed_stride + ids // 8, ids < vocab_size, 255)
    is_banned = (byte.to(tl.int32) >> ids % 8) & 1 == 0
    row = tl.load(logits_rows + mask).to(tl.int64)
    tl.store(logits + row * vocab_size + ids, float("-inf"), is_banned)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    x = (x ^ x >> 30) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    x = (x ^ x >> 27) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return x ^ x >> 31


@triton.jit
def exponential_noise(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Return -log(1 - u), where u is uniform in (0, 1), and a hash of `key` and the token id."""
    bits = mix(key + tl.full([], GOLDEN, tl.uint64) * (ids + 1).to(tl.uint64)) >> 12
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    # Winners have a small u, whose digits 1 - u would lose, so a series is used there.
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3 + u / 4))), -tl.log(1 - u))


@triton.jit
def weigh(scores: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((scores - top) / temperature)


@triton.jit
def load_scores(scores: tl.tensor, places: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.load(scores + places, places < count, float("-inf"))


@triton.jit
def keep_best(
    best: tl.tensor, best_ids: tl.tensor, scores: tl.tensor, ids: tl.tensor
) -> tuple[tl.tensor, ...]:
    better = scores > best
    return tl.where(better, scores, best), tl.where(better, ids, best_ids)


@triton.jit
def lowest_id_of_best(best: tl.tensor, best_ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), best_ids, 2**30))


@triton.jit
def kth_weight(
    first_weights: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    top_k: tl.tensor,
) -> tl.tensor:
    """Return the `top_k`-th largest of `count` weights, or `floor` if that is more.

    The first block of them is given, and the rest are read from `scores`. It bisects the bit
    patterns, which for positive floats have the same order as the values.
    """
    BLOCK: tl.constexpr = first_weights.shape[0]
    low = floor.to(tl.int32, bitcast=True)
    high = tl.full([], ONE_AS_BITS, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        cut = middle.to(tl.float32, bitcast=True)
        counts = (first_weights >= cut).to(tl.int32)
        for base in range(BLOCK, count, BLOCK):
            block = load_scores(scores, base + tl.arange(0, BLOCK), count)
            counts += (weigh(block, top, temperature) >= cut).to(tl.int32)
        is_enough = tl.sum(counts) >= top_k
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def race(
    scores: tl.tensor,
    token_ids: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    key: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the place of the winner among the weights from `floor` up, and the sum of those.

    `token_ids` ascend. Without them, a score's place is its token's id.
    """
    best = tl.zeros([BLOCK], tl.float32)
    best_places = tl.zeros([BLOCK], tl.int32)
    masses = tl.zeros([BLOCK], tl.float32)
    for base in range(0, count, BLOCK):
        places = base + tl.arange(0, BLOCK)
        ids = places
        if token_ids is not None:
            ids = tl.load(token_ids + places, places < count, 0)
        weights = weigh(load_scores(scores, places, count), top, temperature)
        weights = tl.where(weights >= floor, weights, 0.0)
        masses += weights
        speeds = weights / exponential_noise(key, ids)
        best, best_places = keep_best(best, best_places, speeds, places)
    return lowest_id_of_best(best, best_places), tl.sum(masses)


@triton.jit
def draw(
    scores: tl.tensor,
    token_ids: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    top_p: tl.tensor,
    key: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the place of the token that is drawn from the weights from `floor` up, under top-p."""
    winner, mass = race(scores, token_ids, count, top, temperature, floor, key, BLOCK)
    is_in_doubt = top_p < 1
    while is_in_doubt:
        own_bits = weigh(tl.load(scores + winner), top, temperature).to(tl.int32, bitcast=True)
        # The floor becomes the least weight that is heavier. It always rises, so the loop ends.
        own_bits = tl.maximum(own_bits, floor.to(tl.int32, bitcast=True))
        floor = (own_bits + 1).to(tl.float32, bitcast=True)
        heavier = tl.zeros([BLOCK], tl.float32)
        for base in range(0, count, BLOCK):
            block = load_scores(scores, base + tl.arange(0, BLOCK), count)
            weights = weigh(block, top, temperature)
            heavier += tl.where(weights >= floor, weights, 0.0)
        heavier_mass = tl.sum(heavier)
        is_in_doubt = (heavier_mass > 0) & (heavier_mass >= top_p * mass)
        if is_in_doubt:
            winner, _ = race(scores, token_ids, count, top, temperature, floor, key, BLOCK)
    return winner


@triton.jit
def shortlist(
    logits: tl.tensor,
    listed_scores: tl.tensor,
    listed_ids: tl.tensor,
    vocab_size: tl.tensor,
    top: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Copy the tokens whose weight is at least `floor` to a list, and return its length."""
    count = tl.zeros([], tl.int32)
    for base in range(0, vocab_size, BLOCK):
        ids = base + tl.arange(0, BLOCK)
        scores = load_scores(logits, ids, vocab_size)
        is_listed = weigh(scores, top, temperature) >= floor
        places = count + tl.cumsum(is_listed.to(tl.int32), 0) - 1
        tl.store(listed_scores + places, scores, is_listed)
        tl.store(listed_ids + places, ids, is_listed)
        count += tl.sum(is_listed.to(tl.int32))
    tl.debug_barrier()  # a thread may read entries that another wrote
    return count


@triton.jit(do_not_specialize_on_alignment=["rows", "positions"])
def sample(
    logits: tl.tensor,
    listed_scores: tl.tensor,
    listed_ids: tl.tensor,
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
    """Grid: (rows of logits). The two lists are scratch space with the shape of `logits`."""
    wait_for_inputs()
    index = tl.program_id(0).to(tl.int64)
    logits += index * vocab_size
    listed_scores += index * vocab_size
    listed_ids += index * vocab_size
    row = tl.load(rows + index)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_ids = tl.zeros([BLOCK], tl.int32)
    for base in range(0, vocab_size, BLOCK):
        ids = base + tl.arange(0, BLOCK)
        best, best_ids = keep_best(best, best_ids, load_scores(logits, ids, vocab_size), ids)
    token = lowest_id_of_best(best, best_ids)

    temperature = tl.load(temperatures + row)
    top = tl.max(best)
    # Weights would be NaN without a finite top, as when every token is banned.
    if (temperature > 0) & (tl.abs(top) < float("inf")):
        golden = tl.full([], GOLDEN, tl.uint64)
        seed = tl.load(seeds + row).to(tl.uint64, bitcast=True)
        key = mix(mix(seed) + golden * (tl.load(positions + index) + 1).to(tl.uint64))
        floor = tl.maximum(tl.load(min_ps + row), LEAST_WEIGHT)
        top_k = tl.load(top_ks + row)
        top_p = tl.load(top_ps + row)
        if (top_k > 0) & (top_k < vocab_size):
            # The k-th of each lane's best is a floor that few more than k tokens reach.
            lane_weights = weigh(best, top, temperature)
            floor = kth_weight(lane_weights, logits, 0, top, temperature, floor, top_k)
            count = shortlist(
                logits, listed_scores, listed_ids, vocab_size, top, temperature, floor, BLOCK
            )
            listed = weigh(load_scores(listed_scores, tl.arange(0, BLOCK), count), top, temperature)
            floor = kth_weight(listed, listed_scores, count, top, temperature, floor, top_k)
            place = draw(
                listed_scores, listed_ids, count, top, temperature, floor, top_p, key, BLOCK
            )
            token = tl.load(listed_ids + place)
        else:
            token = draw(logits, None, vocab_size, top, temperature, floor, top_p, key, BLOCK)
    tl.store(out + index, token)
