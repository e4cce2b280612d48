"""The pool of KV blocks, and the prefix cache that finds them by their content."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """Blocks are counted by reference, and one that nobody holds is free.

    A free block stays in the prefix cache until `allocate` reuses it. So a block that `find`
    returned must be passed to `share` before the next call of `allocate`.

    A snapshot is several free blocks that are cached and evicted as one, under its first block.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts: list[int] = []  # grows as blocks are first used
        self._empty: list[int] = []  # free, and not cached
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, oldest first
        self._block_by_key: dict[Hashable, int] = {}
        self._key_by_block: dict[int, Hashable] = {}
        self._snapshots: dict[int, list[int]] = {}  # by first block
        self._num_used = 0

    @property
    def num_used(self) -> int:
        return self._num_used

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    def allocate(self) -> int:
        """Take a free block, of which there must be one.

        An empty block comes first, then untouched memory, and only then the oldest cached block.
        """
        if self._empty:
            block = self._empty.pop()
        elif len(self._ref_counts) < self.num_blocks:
            block = len(self._ref_counts)
            self._ref_counts.append(0)
        else:
            self._evict(next(iter(self._evictable)))
            block = self._empty.pop()
        self._ref_counts[block] = 1
        self._num_used += 1
        return block

    def __contains__(self, key: Hashable) -> bool:
        return key in self._block_by_key

    def find(self, key: Hashable) -> int | None:
        return self._block_by_key.get(key)

    def blocks_of(self, key: Hashable) -> list[int]:
        """Return the block, or the blocks of the snapshot, that a key is cached with."""
        first = self._block_by_key[key]
        return self._snapshots.get(first, [first])

    def count_free(self, blocks: Iterable[int]) -> int:
        """Return by how much sharing these blocks would lower `num_free`."""
        return sum(self._ref_counts[block] == 0 for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Take a reference to each of these cached blocks, which keeps it from being reused."""
        for block in blocks:
            if not self._ref_counts[block]:
                del self._evictable[block]
                self._num_used += 1
            self._ref_counts[block] += 1

    def cache(self, block: int, key: Hashable) -> None:
        """Let `find` return a full block that the caller holds. The first block with a key wins."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        """Give up a reference to each block. The last of them will be evicted first."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            self._num_used -= 1
            if block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def add_snapshot(self, key: Hashable, num_blocks: int) -> list[int]:
        """Cache that many free blocks under a key that is new, and return them."""
        blocks = [self.allocate() for _ in range(num_blocks)]
        for block in blocks:
            self._ref_counts[block] = 0
        self._num_used -= num_blocks
        self.cache(blocks[0], key)
        self._evictable[blocks[0]] = None
        self._snapshots[blocks[0]] = blocks
        return blocks

    def use_snapshot(self, key: Hashable) -> list[int]:
        """Return the blocks of a snapshot that is cached, and make it the last to be evicted."""
        first = self._block_by_key[key]
        self._evictable.move_to_end(first)
        return self._snapshots[first]

    def drop_snapshot(self, key: Hashable) -> None:
        """Evict a snapshot now, if it is still cached."""
        if key in self._block_by_key:
            self._evict(self._block_by_key[key])

    def _evict(self, block: int) -> None:
        del self._evictable[block]
        del self._block_by_key[self._key_by_block.pop(block)]
        self._empty += self._snapshots.pop(block, [block])
