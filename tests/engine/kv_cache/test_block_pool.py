from tailrace_engine.kv_cache.block_pool import BlockPool


def test_eviction_takes_the_oldest_prefix_from_its_tail():
    pool = BlockPool(4)
    old = [pool.allocate(), pool.allocate()]
    new = [pool.allocate(), pool.allocate()]
    keys = ["a", "ab", "x", "xy"]
    for block, key in zip(old + new, keys, strict=True):
        pool.cache(block, key)
    pool.release(old)
    pool.release(new)
    assert pool.allocate() == old[1]
    assert [pool.find(key) for key in keys] == [old[0], None, *new]


def test_an_empty_block_is_reused_before_new_memory_is_touched():
    pool = BlockPool(1000)
    pool.release([pool.allocate()])
    assert pool.allocate() == 0
