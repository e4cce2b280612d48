"""The layout and the manager, with no scheduler."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.kv_cache.manager import KVCacheManager
from tailrace_engine.kv_cache.spec import AttentionSpec, StateSpec

WINDOWS = st.none() | st.integers(1, 9)


def make_manager(windows, block_size, chunk_size=100):
    return KVCacheManager(
        num_blocks=1000,
        block_size=block_size,
        windows=tuple(windows),
        chunk_size=chunk_size,
        prefix_caching=True,
    )


def layout_of(specs, max_positions):
    return KVCacheLayout.of(specs, max_positions, lambda spec: spec.values_per_token)


ATTENTION_SPECS = st.builds(AttentionSpec, st.integers(1, 3), st.integers(1, 20), WINDOWS)


@given(st.lists(ATTENTION_SPECS | st.builds(StateSpec, st.integers(1, 40)), min_size=1))
def test_each_layer_has_its_own_window_and_no_two_layers_share_memory(specs):
    layout = layout_of(specs, max_positions=8)
    used = Counter()
    for layer, spec in enumerate(specs):
        if isinstance(spec, StateSpec):
            start = layout.state_offsets[layer]
            assert start + spec.size <= layout.state_size
            used.update(range(start, start + spec.size))
            continue
        group, tensor, start = layout.page_places[layer]
        assert tensor < layout.num_tensors
        assert start + spec.values_per_token <= layout.page_size
        used.update((group, tensor, start + index) for index in range(spec.values_per_token))
        can_be_outgrown = spec.sliding_window and spec.sliding_window < 8
        assert layout.windows[group] == (spec.sliding_window if can_be_outgrown else None)
    assert set(used.values()) == {1}


@pytest.mark.parametrize(
    ("full", "padding"),
    [(AttentionSpec(2, 64), 0), (AttentionSpec(1, 64), 0), (AttentionSpec(2, 128), 1024)],
)
def test_five_windowed_layers_to_each_full_one_waste_little_memory(full, padding):
    specs = ([AttentionSpec(2, 64, 512)] * 5 + [full]) * 4
    layout = layout_of(specs, max_positions=32768)
    assert layout.windows.count(None) <= 2
    total = len(layout.windows) * layout.num_tensors * layout.page_size
    assert total == padding + sum(spec.values_per_token for spec in specs)


@settings(max_examples=300)
@given(windows=st.lists(WINDOWS, min_size=1, max_size=3), size=st.integers(1, 3), data=st.data())
def test_a_hit_is_the_longest_prefix_for_which_every_group_has_its_blocks(windows, size, data):
    manager = make_manager(windows, size)
    hashes = BlockHashes(list(range(10 * size)), "", size)
    cached = {}
    for group in range(len(windows)):
        missing = data.draw(st.sets(st.integers(0, 9), max_size=3))
        for index in set(range(10)) - missing:
            cached[group, index] = manager.pool.allocate()
            manager.pool.cache(cached[group, index], (group, hashes[index]))

    def needed(window, length):
        """The blocks that the next token attends to, and always the last."""
        end = length * size
        seen = [at for at in range(end) if not window or end - at < window or at == end - 1]
        return sorted({position // size for position in seen})

    def is_hit(length):
        return all(
            (group, index) in cached
            for group, window in enumerate(windows)
            for index in needed(window, length)
        )

    max_tokens = data.draw(st.integers(0, 10 * size))
    longest = max(filter(is_hit, range(max_tokens // size + 1)))
    hit = manager.find_hit(hashes, max_tokens)
    assert hit.num_slots == longest * size
    for group, table in enumerate(hit.tables):
        assert len(table.ids) == longest
        assert table.held == [cached[group, index] for index in needed(windows[group], longest)]


@given(
    windows=st.lists(WINDOWS, min_size=1, max_size=3),
    size=st.integers(1, 4),
    chunks=st.lists(st.integers(1, 5), min_size=1, max_size=30),
)
def test_a_request_never_holds_more_than_its_admission_counted(windows, size, chunks):
    manager = make_manager(windows, size, chunk_size=5)
    blocks = manager.find_hit(BlockHashes([], "", size), 0)
    counted = manager.blocks_to_admit(blocks, sum(chunks))
    manager.claim(blocks)
    position = 0
    for chunk in chunks:
        manager.free_behind_windows(blocks, position)
        position += chunk
        manager.allocate(blocks, position)
        assert manager.pool.num_used <= counted
    manager.free(blocks)
    assert manager.pool.num_used == 0
