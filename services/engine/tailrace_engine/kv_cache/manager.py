"""Decides which blocks each request holds: prefix hits, allocation and release."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.kv_cache.copies import BlockData, BlockLoad, Copy
from tailrace_engine.kv_cache.layout import Windows, count_blocks, peak_group_blocks
from tailrace_engine.kv_cache.prefixes import STATES, Key, PrefixFinder
from tailrace_engine.kv_cache.snapshots import StateSnapshots


@dataclass(slots=True)
class BlockTable:
    """A request's blocks in one group of layers, in the order of its tokens."""

    window: int | None
    ids: list[int]
    num_behind_window: int = 0  # so many leading entries name the null block, and hold nothing

    @property
    def held(self) -> list[int]:
        return self.ids[self.num_behind_window :]


class TableEntries(NamedTuple):
    """The entries of a group's block table, from index `first` on."""

    group: int
    first: int
    ids: list[int]


@dataclass(slots=True)
class KVCacheBlocks:
    """All of a request's blocks. Only the manager changes them."""

    tables: list[BlockTable]  # one for each group, all of one length
    num_slots: int  # the tokens that the tables cover
    num_cached_blocks: int  # so many leading entries were offered to the prefix cache
    branch_point: int = 0  # how many tokens the hit would have had, with a snapshot of the state
    first_changed: dict[int, int] = field(default_factory=dict)  # by group

    def mark_changed(self, group: int, index: int) -> None:
        self.first_changed[group] = min(index, self.first_changed.get(group, index))

    def take_changes(self) -> list[TableEntries]:
        """Return what the runner's copy of the tables lacks, with no entry twice."""
        changes = [
            TableEntries(group, first, self.tables[group].ids[first:])
            for group, first in self.first_changed.items()
        ]
        self.first_changed.clear()
        return changes


class KVCacheManager:
    """It holds no tensors. A request goes through these calls, in this order:

    1. `find_hit`, and `blocks_to_admit` to see whether the request fits.
    2. `claim`. No block may be allocated since `find_hit`, because that could evict the hit.
    3. In each step: `free_behind_windows`, `capacity`, `allocate` and `cache_full_blocks`.
    4. `free`, when the request ends or is preempted.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        block_size: int,
        windows: Windows,
        chunk_size: int,
        prefix_caching: bool,
        blocks_per_state: int = 0,
    ) -> None:
        """`chunk_size` is the most tokens of one request that a step computes."""
        self.pool = BlockPool(num_blocks)
        self.null_block = num_blocks  # the runner keeps one block more than the pool has
        self._block_size = block_size
        self._windows = windows
        self._sliding_groups = [group for group, window in enumerate(windows) if window]
        self._chunk_size = chunk_size
        self._prefix_caching = prefix_caching
        self._blocks_per_state = blocks_per_state
        self.finder = PrefixFinder(block_size, windows, needs_snapshot=blocks_per_state > 0)
        self.copies: list[Copy] = []  # for the next step to run
        # It hears of each block that is computed in full, and of each snapshot that is kept.
        self.on_cached: Callable[[Key], None] = lambda key: None
        self.snapshots: StateSnapshots | None = None
        if prefix_caching and blocks_per_state:
            self.snapshots = StateSnapshots(
                self.pool,
                self.copies,
                lambda key: self.on_cached(key),
                block_size=block_size,
                blocks_per_state=blocks_per_state,
            )

    def find_hit(self, hashes: BlockHashes, max_tokens: int) -> KVCacheBlocks:
        """Return the longest prefix that every layer can go on from. Its blocks are not held."""
        max_length = max_tokens // self._block_size if self._prefix_caching else 0
        length, branch_point = self.finder.find(hashes, max_length, self.pool.__contains__)
        tables = []
        for group, window in enumerate(self._windows):
            first = self.finder.first_needed(window, length)
            ids = [self.null_block] * first
            for index in range(first, length):
                ids += self.pool.blocks_of((group, hashes[index]))
            tables.append(BlockTable(window, ids, num_behind_window=first))
        return KVCacheBlocks(
            tables,
            num_slots=length * self._block_size,
            num_cached_blocks=length,
            branch_point=branch_point * self._block_size,
        )

    def size_of(self, key: Key) -> int:
        """Return the number of blocks that are cached under a key."""
        group, _ = key
        return self._blocks_per_state if group == STATES else 1

    def load(self, keys: list[Key], data: Mapping[Key, list[BlockData]]) -> bool:
        """Cache all of a prefix, with `data` for the keys that the pool lacks, if there is room."""
        snapshot = keys[-1] if self.snapshots else None
        block_keys = keys[:-1] if snapshot else keys
        present = [self.pool.blocks_of(key)[0] for key in block_keys if key in self.pool]
        num_missing = len(block_keys) - len(present)
        if (
            self.pool.count_free(present) + num_missing + self._blocks_per_state
            > self.pool.num_free
        ):
            return False

        # What is here already must not be evicted for the rest.
        self.pool.share(present)
        if snapshot and snapshot in self.pool:
            self.pool.use_snapshot(snapshot)
        load = BlockLoad([], [])
        for key in keys:
            if key in self.pool:
                continue
            if key == snapshot:
                self.pool.add_snapshot(key, self._blocks_per_state)
            else:
                self.pool.cache(self.pool.allocate(), key)
            load.blocks.extend(self.pool.blocks_of(key))
            load.data.extend(data[key])
        self.copies.append(load)
        self.pool.release([self.pool.blocks_of(key)[0] for key in block_keys])
        return True

    def take_copies(self) -> list[Copy]:
        copies = self.copies.copy()
        self.copies.clear()
        return copies

    def blocks_to_admit(self, hit: KVCacheBlocks, num_tokens: int) -> int:
        """Return the free blocks that it takes to claim a hit and go on to `num_tokens`."""
        for_hit = sum(self.pool.count_free(table.held) for table in hit.tables)
        return for_hit + self.blocks_to_grow(hit, num_tokens)

    def blocks_to_grow(self, blocks: KVCacheBlocks, num_tokens: int) -> int:
        """Return how many more blocks a request will hold, at most, on its way to `num_tokens`."""
        total = 0
        for table in blocks.tables:
            peak = peak_group_blocks(
                table.window,
                num_tokens - table.num_behind_window * self._block_size,
                block_size=self._block_size,
                chunk_size=self._chunk_size,
            )
            num_held = len(table.ids) - table.num_behind_window
            total += max(0, peak - num_held)
        return total

    def claim(self, hit: KVCacheBlocks) -> None:
        for group, table in enumerate(hit.tables):
            self.pool.share(table.held)
            hit.mark_changed(group, 0)

    def free_behind_windows(self, blocks: KVCacheBlocks, position: int) -> None:
        """Free the blocks that no token from `position` on attends to. They stay cached.

        The request must never compute an earlier position with these blocks again.
        """
        for group in self._sliding_groups:
            table = blocks.tables[group]
            start = table.num_behind_window
            end = self.finder.first_visible(table.window, position)
            if end > start:
                self.pool.release(table.ids[start:end])
                table.ids[start:end] = [self.null_block] * (end - start)
                table.num_behind_window = end
                blocks.mark_changed(group, start)

    def capacity(self, blocks: KVCacheBlocks) -> int:
        """Return the most tokens that `allocate` could give this request room for now."""
        return blocks.num_slots + self.pool.num_free // len(self._windows) * self._block_size

    def steady_until(self, blocks: KVCacheBlocks) -> int:
        """Return the first position at which a request will need a block, or can free one."""
        position = blocks.num_slots
        for group in self._sliding_groups:
            table = blocks.tables[group]
            assert table.window
            second_block = (table.num_behind_window + 1) * self._block_size
            position = min(position, second_block + table.window - 1)
        return position

    def allocate(self, blocks: KVCacheBlocks, num_tokens: int) -> None:
        """Extend the tables to cover `num_tokens`, which must be within `capacity`."""
        if num_tokens <= blocks.num_slots:
            return
        count = count_blocks(num_tokens - blocks.num_slots, self._block_size)
        for group, table in enumerate(blocks.tables):
            blocks.mark_changed(group, len(table.ids))
            table.ids += [self.pool.allocate() for _ in range(count)]
        blocks.num_slots += count * self._block_size

    def cache_full_blocks(
        self, blocks: KVCacheBlocks, hashes: BlockHashes, num_tokens: int
    ) -> None:
        """Offer the blocks of the first `num_tokens` to other requests.

        These tokens must be final, and either computed or in the step that is being scheduled.
        Each layer writes a whole step's keys and values before it reads any, so a request can hit
        blocks that the same step fills.
        """
        num_full = num_tokens // self._block_size
        if num_full <= blocks.num_cached_blocks or not self._prefix_caching:
            return
        for group, table in enumerate(blocks.tables):
            for index in range(max(blocks.num_cached_blocks, table.num_behind_window), num_full):
                key = group, hashes[index]
                self.pool.cache(table.ids[index], key)
                self.on_cached(key)
        blocks.num_cached_blocks = num_full

    def free(self, blocks: KVCacheBlocks) -> None:
        """Release them by position, so that a prefix outlives what is useless without it."""
        by_position = zip(*(table.ids for table in blocks.tables), strict=True)
        held = [block for ids in by_position for block in ids if block != self.null_block]
        self.pool.release(held)
