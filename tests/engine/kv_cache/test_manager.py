"""The layout and the manager, with no scheduler."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.layout import KVCacheLayout
from tailrace_engine.kv_cache.manager import KVCacheManager
from tailrace_engine.kv_cache.spec import CacheSpec

WINDOWS = st.none() | st.integers(1, 9)


def make_manager(windows, block_size, chunk_size=100):
    return KVCacheManager(
        num_blocks=1000,
        block_size=block_size,
        windows=tuple(windows),
        chunk_size=chunk_size,
        prefix_caching=True,
    )


@given(st.lists(st.builds(CacheSpec, st.integers(1, 2), st.just(8), WINDOWS), min_size=1))
def test_each_layer_has_its_own_window_and_no_two_layers_share_memory(specs):
    layout = KVCacheLayout.of(specs, max_positions=8)
    assert len(set(layout.layers)) == len(specs)
    assert len(set(Counter(layer.group for layer in layout.layers).values())) == 1
    for spec, layer in zip(specs, layout.layers, strict=True):
        assert layout.tensors[layer.tensor] == (spec.num_kv_heads, spec.head_dim)
        can_be_outgrown = spec.sliding_window and spec.sliding_window < 8
        assert layout.windows[layer.group] == (spec.sliding_window if can_be_outgrown else None)


def test_five_windowed_layers_to_each_full_one_waste_no_memory():
    specs = ([CacheSpec(2, 64, 512)] * 5 + [CacheSpec(2, 64)]) * 4
    layout = KVCacheLayout.of(specs, max_positions=32768)
    assert layout.windows == (512, 512, 512, 512, 512, None)
    assert len(layout.tensors) == 4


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
