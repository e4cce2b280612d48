"""The host's division of a step's work, against a slow count of what must be done."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tailrace_kernels.chunks import BatchLimits, Chunks
from tailrace_kernels.gpu.attention import UNLIMITED
from tailrace_kernels.gpu.work_lists import (
    BEGIN,
    END,
    ROW,
    SIZE,
    UNSPLIT,
    AttentionPlanner,
    RecurrencePlanner,
)

STEPS = st.lists(st.tuples(st.integers(0, 90), st.integers(1, 20)), min_size=1, max_size=8)


def planned(planner, step, num_drafts=0):
    """Return the chunks, and a list of the size that any batch of as many tokens would get."""
    starts, sizes = np.array(step, np.int32).T
    rows = np.arange(len(step), dtype=np.int32)
    chunks = Chunks(sizes.cumsum() - sizes, rows, starts, sizes, np.minimum(sizes - 1, num_drafts))
    work = np.zeros(planner.shape(BatchLimits(int(sizes.sum()), len(step))), np.int32)
    if planner.has_work(sizes.max()):
        planner.fill(work, chunks)
    return chunks, work


@given(
    step=STEPS,
    sizes=st.sampled_from([(1, 4), (5, UNLIMITED), (1, UNLIMITED)]),
    tile_tokens=st.integers(1, 7),
    window=st.sampled_from([1, 9, UNLIMITED]),
    num_pieces=st.integers(1, 30),
    is_fixed=st.booleans(),
)
def test_each_query_meets_each_of_its_keys_once(
    step, sizes, tile_tokens, window, num_pieces, is_fixed
):
    planner = AttentionPlanner(*sizes, tile_tokens, window, 4, num_pieces, 2 * num_pieces, is_fixed)
    chunks, work = planned(planner, step)
    merges, items = (part[part[:, SIZE] > 0].tolist() for part in np.split(work, [num_pieces]))

    def pairs(first_token, row, start, size, begin=0, end=UNLIMITED):
        for position in range(start, start + size):
            for key in range(max(begin, position - window + 1), min(end, position + 1)):
                yield first_token + position - start, row, key

    own_chunks = [each for each in np.array(chunks[:4]).T if sizes[0] <= each[SIZE] <= sizes[1]]
    want = Counter(pair for chunk in own_chunks for pair in pairs(*chunk))
    assert Counter(pair for item in items for pair in pairs(*item[:6])) == want

    lengths = [item[END] - item[BEGIN] for item in items]
    assert lengths == sorted(lengths, reverse=True)
    written = sorted((part, *tile) for *tile, _, _, part, _ in items if part != UNSPLIT)
    merged = [
        (part, *tile)
        for *tile, _, _, first, count in merges
        for part in range(first, first + count)
    ]
    assert written == merged
    assert [part for part, *_ in written] == list(range(len(written)))
    assert len(written) <= planner.max_parts


def test_a_long_request_is_split_however_many_short_ones_are_beside_it():
    planner = AttentionPlanner(1, 16, 4, UNLIMITED, 128, 66, 132, has_fixed_pieces=False)
    _, work = planned(planner, [(32767, 1)] + [(100, 1)] * 200)
    items = work[planner.num_pieces :]
    longest = items[(items[:, ROW] == 0) & (items[:, SIZE] > 0)]
    assert (longest[:, END] - longest[:, BEGIN]).max() == 7 * 128


@given(step=STEPS, num_drafts=st.integers(0, 3))
def test_each_token_is_in_one_run_and_no_draft_is_tiled(step, num_drafts):
    tokens = []
    for is_tiled in True, False:
        chunks, work = planned(RecurrencePlanner(5, is_tiled), step, num_drafts)
        for first_token, row, start, size, num_kept in work:
            assert not is_tiled or num_kept == size
            tokens += [(first_token + at, row, start + at, at >= num_kept) for at in range(size)]
    assert sorted(tokens) == [
        (first_token + at, row, start + at, at >= size - num_tentative)
        for first_token, row, start, size, num_tentative in np.array(chunks[:5]).T
        for at in range(size)
    ]
