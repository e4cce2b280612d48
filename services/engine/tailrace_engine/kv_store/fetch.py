"""Reads one request's prefix from the store, for as long as that is quicker than computing it."""

import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Protocol

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.copies import BlockData
from tailrace_engine.kv_cache.manager import KVCacheManager
from tailrace_engine.kv_cache.prefixes import Key

Entry = list[BlockData]  # one block, or all the blocks of a snapshot

# A fetch may take this long, and this share of the time that it could save, before it has read
# anything. From then on it must keep ahead of the model.
GRACE_SECONDS = 0.02
SEARCH_SHARE = 0.1


class Store(Protocol):
    """`has` and `read` may wait for the disk, so only a task given to `run` may call them."""

    @property
    def capacity(self) -> int:
        """The number of blocks that it can hold."""

    def has(self, key: Key) -> bool: ...

    def read(self, key: Key, num_blocks: int) -> Entry | None:
        """Return None if the entry is missing or damaged."""

    def run(self, task: Callable[[], None]) -> None:
        """Run a task on the store's reading thread."""

    def put(self, key: Key, entry: Entry) -> None: ...

    def flush(self) -> None:
        """Wait until every entry that was put is on disk."""

    def take_counts(self) -> dict[str, int]:
        """Return what it has counted since the last call, for the metrics."""


class Fetch:
    """`run` is on the store's thread. It only asks the pool, whose answers may be out of date."""

    def __init__(
        self,
        hashes: BlockHashes,
        wanted: range,
        seconds_per_block: float,
        entries: dict[Key, Entry],
    ) -> None:
        """`wanted` holds the indexes of the blocks from the pool's hit to the longest one."""
        self.entries = entries
        self.relied_on: list[Key] = []  # the pool's part of the prefix, once the rest is read
        self.done = threading.Event()
        self.was_too_slow = False
        self._hashes = hashes
        self._wanted = wanted
        self._seconds_per_block = seconds_per_block
        self._began = time.monotonic()
        self._blocks_earned = len(wanted) * SEARCH_SHARE
        hashes[wanted[-1]]  # computes them all, so that the two threads only read them

    @property
    def is_overdue(self) -> bool:
        allowed = GRACE_SECONDS + self._blocks_earned * self._seconds_per_block
        return self.was_too_slow or time.monotonic() - self._began > allowed

    def run(self, store: Store, kv_cache: KVCacheManager) -> None:
        try:
            self._read_prefix(store, kv_cache)
        finally:
            self.done.set()

    def _read_prefix(self, store: Store, kv_cache: KVCacheManager) -> None:
        @cache
        def is_cached(key: Key) -> bool:
            if key in self.entries or key in kv_cache.pool:
                return True
            return not self.is_overdue and store.has(key)

        length = kv_cache.finder.find(self._hashes, self._wanted.stop, is_cached).length
        gain = length - self._wanted.start
        if gain <= 0:
            return
        keys = [
            key for key in kv_cache.finder.keys(self._hashes, length) if key not in self.entries
        ]
        sizes = {key: kv_cache.size_of(key) for key in keys if key not in kv_cache.pool}
        total = sum(sizes.values())
        num_read = 0
        for key, size in sizes.items():
            if self.is_overdue:
                self.was_too_slow = True
                return
            num_read += size  # in advance, because a snapshot is most of some prefixes
            self._blocks_earned = max(self._blocks_earned, gain * num_read / total)
            entry = store.read(key, size)
            if entry is None:
                return
            self.entries[key] = entry
        self.relied_on = [key for key in keys if key not in sizes]
