"""Decides which blocks each request holds: prefix hits, allocation and release."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.kv_cache.layout import Windows, count_blocks, peak_group_blocks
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
        self.snapshots: StateSnapshots | None = None
        if prefix_caching and blocks_per_state:
            self.snapshots = StateSnapshots(
                self.pool, block_size=block_size, blocks_per_state=blocks_per_state
            )

    def find_hit(self, hashes: BlockHashes, max_tokens: int) -> KVCacheBlocks:
        """Return the longest prefix that every layer can go on from. Its blocks are not held."""
        hit = self._find_blocks(hashes, max_tokens if self._prefix_caching else 0)
        branch_point = hit.num_slots
        while self.snapshots:
            position = self.snapshots.find(hashes, hit.num_slots)
            if position == hit.num_slots:
                break
            hit = self._find_blocks(hashes, position)
        hit.branch_point = branch_point
        return hit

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
            end = self._first_visible_block(table.window, position)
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
                self.pool.cache(table.ids[index], (group, hashes[index]))
        blocks.num_cached_blocks = num_full

    def free(self, blocks: KVCacheBlocks) -> None:
        """Release them by position, so that a prefix outlives what is useless without it."""
        by_position = zip(*(table.ids for table in blocks.tables), strict=True)
        held = [block for ids in by_position for block in ids if block != self.null_block]
        self.pool.release(held)

    def _find_blocks(self, hashes: BlockHashes, max_tokens: int) -> KVCacheBlocks:
        length = max_tokens // self._block_size
        tables: list[BlockTable] = []
        while len(tables) < len(self._windows):
            table = self._find_group_hit(len(tables), hashes, length)
            if tables and len(table.ids) < length:
                tables.clear()  # a shorter hit needs other blocks in each window, so ask again
            else:
                tables.append(table)
            length = len(table.ids)
        return KVCacheBlocks(tables, num_slots=length * self._block_size, num_cached_blocks=length)

    def _find_group_hit(self, group: int, hashes: BlockHashes, length: int) -> BlockTable:
        """Return the longest prefix, of at most `length` blocks, that a group can go on from."""
        window = self._windows[group]
        while True:
            first = self._first_visible_block(window, length * self._block_size)
            # A window of one token needs no block, but only a prefix that was computed is a hit.
            first = max(0, min(first, length - 1))
            run = self._cached_run(group, hashes, first, length)
            if first == 0 or first + len(run) == length:
                return BlockTable(window, [self.null_block] * first + run, num_behind_window=first)
            length = first + len(run)  # every length in between needs the missing block too

    def _cached_run(self, group: int, hashes: BlockHashes, start: int, end: int) -> list[int]:
        """Return the cached blocks from index `start` on, up to the first that is missing."""
        ids = []
        for index in range(start, end):
            block = self.pool.find((group, hashes[index]))
            if block is None:
                break
            ids.append(block)
        return ids

    def _first_visible_block(self, window: int | None, position: int) -> int:
        if window is None:
            return 0
        return max(0, position - window + 1) // self._block_size
