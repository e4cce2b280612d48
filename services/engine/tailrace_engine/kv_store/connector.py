"""The scheduler's side of the store: it plans a step's loads and saves, and never waits for a disk.

A request that has room waits at the head of its queue until its prefix is fetched. The entries then
join the pool's prefix cache, where the request finds them like any other hit.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.copies import BlockData, BlockSave
from tailrace_engine.kv_cache.manager import KVCacheManager
from tailrace_engine.kv_cache.prefixes import Key
from tailrace_engine.kv_store.fetch import Fetch, Store

ANSWER_SECONDS = 0.001  # a miss is known by then, so most requests lose no step
IDLE_SECONDS = 0.005  # it is short because the core reads no commands while it waits
# Blocks that are only ever hit in the pool are saved again each time that this share of the store
# has been written. Otherwise a system prompt would be the first thing to age out of it.
REFRESH_SHARE = 0.25
# Smaller steps say little about a prompt's cost, because they are bound by reading the weights.
TOKENS_TO_TIME = 64
STEPS_AVERAGED = 4


class KVConnector:
    def __init__(self, store: Store, kv_cache: KVCacheManager, seconds_per_token: float) -> None:
        """`seconds_per_token` is a first estimate of the time to compute a prompt."""
        self._store = store
        self._kv_cache = kv_cache
        self._pool = kv_cache.pool
        self._finder = kv_cache.finder
        self._seconds_per_token = seconds_per_token
        self._fetches: dict[int, Fetch] = {}  # by request id
        self._latest: Fetch | None = None  # only one runs at a time
        self._unsaved: dict[Key, None] = {}  # an ordered set
        self._fresh: set[Key] = set()  # saved or loaded lately
        self._num_fresh_blocks = 0
        self._counts = Counter[str]()

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def offer(self, key: Key) -> None:
        """Save a block or a snapshot in the next step, if it is still in the pool by then."""
        self._unsaved[key] = None

    def plan_saves(self, max_blocks: int) -> list[Key]:
        """Call it before a step's first chunk is planned, so that every cached block is filled."""
        keys: list[Key] = []
        blocks: list[int] = []
        while self._unsaved and len(blocks) < max_blocks:
            key = next(iter(self._unsaved))
            del self._unsaved[key]
            if key in self._pool:
                keys.append(key)
                blocks += self._pool.blocks_of(key)
        if blocks:
            self._kv_cache.copies.append(BlockSave(blocks))
            self._mark_fresh(keys)
        return keys

    def record_saves(self, keys: Sequence[Key], data: Sequence[BlockData]) -> None:
        remaining = iter(data)
        for key in keys:
            self._store.put(key, list(islice(remaining, self._kv_cache.size_of(key))))

    def is_fetched(self, request_id: int, hashes: BlockHashes, hit: int, max_hit: int) -> bool:
        """Start or check a request's fetch. Return whether there is nothing more to wait for."""
        wanted = range(hit // self._finder.block_size, max_hit // self._finder.block_size)
        if not wanted:
            return True
        fetch = self._fetches.get(request_id)
        if fetch is None or any(key not in self._pool for key in fetch.relied_on):
            if self._latest and not self._latest.done.is_set():
                return self._latest.is_overdue  # the disk hangs, so requests go on without it
            seconds_per_block = self._seconds_per_token * self._finder.block_size
            fetch = Fetch(hashes, wanted, seconds_per_block, fetch.entries if fetch else {})
            self._fetches[request_id] = fetch
            self._latest = fetch
            self._store.run(partial(fetch.run, self._store, self._kv_cache))
            fetch.done.wait(ANSWER_SECONDS)
        if not fetch.done.is_set() and fetch.is_overdue:
            fetch.was_too_slow = True
        return fetch.done.is_set() or fetch.was_too_slow

    def load(self, request_id: int, hashes: BlockHashes, hit: int, max_hit: int) -> bool:
        """Put what was fetched in the pool. Return whether that made the request's hit longer."""
        block_size = self._finder.block_size
        fetch = self._fetches.pop(request_id, None)
        entries = fetch.entries.copy() if fetch else {}
        length = hit // block_size
        if entries:
            prefix = self._finder.find(
                hashes, max_hit // block_size, lambda key: key in entries or key in self._pool
            )
            keys = self._finder.keys(hashes, prefix.length)
            if prefix.length > length and self._kv_cache.load(keys, entries):
                length = prefix.length
                self._mark_fresh(entries)
        for key in self._finder.keys(hashes, length):
            if key not in self._fresh:
                self.offer(key)
        self._counts["store_queried_tokens"] += max_hit // block_size * block_size - hit
        self._counts["store_hit_tokens"] += length * block_size - hit
        self._counts["store_timeouts"] += bool(fetch and fetch.was_too_slow)
        return length * block_size > hit

    def forget(self, request_id: int) -> None:
        self._fetches.pop(request_id, None)

    def wait_for_fetch(self) -> None:
        """Wait briefly. It is for when the core has nothing else to do."""
        if self._latest and not self._latest.is_overdue:
            self._latest.done.wait(IDLE_SECONDS)

    def observe_step(self, num_tokens: int, seconds: float) -> None:
        if num_tokens >= TOKENS_TO_TIME:
            error = seconds / num_tokens - self._seconds_per_token
            self._seconds_per_token += error / STEPS_AVERAGED

    def flush(self) -> None:
        self._store.flush()

    def take_counts(self) -> dict[str, int]:
        counts = {**self._counts, **self._store.take_counts()}
        self._counts.clear()
        return counts

    def _mark_fresh(self, keys: Iterable[Key]) -> None:
        if self._num_fresh_blocks > self._store.capacity * REFRESH_SHARE:
            self._fresh.clear()
            self._num_fresh_blocks = 0
        for key in keys:
            if key not in self._fresh:
                self._fresh.add(key)
                self._num_fresh_blocks += self._kv_cache.size_of(key)
