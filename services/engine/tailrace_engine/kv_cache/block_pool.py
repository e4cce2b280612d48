"""The pool of KV blocks, and the prefix cache that finds them by their content."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """Blocks are counted by reference, and one that nobody holds is free.

    A free block stays in the prefix cache until `allocate` reuses it. So a block that `find`
    returned must be passed to `share` before the next call of `allocate`.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts: list[int] = []  # grows as blocks are first used
        self._empty: list[int] = []  # free, and not cached
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, oldest first
        self._block_by_key: dict[Hashable, int] = {}
        self._key_by_block: dict[int, Hashable] = {}

    @property
    def num_used(self) -> int:
        return len(self._ref_counts) - len(self._empty) - len(self._evictable)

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
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_key[self._key_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block

    def find(self, key: Hashable) -> int | None:
        return self._block_by_key.get(key)

    def count_free(self, blocks: Iterable[int]) -> int:
        """Return by how much sharing these blocks would lower `num_free`."""
        return sum(self._ref_counts[block] == 0 for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Take a reference to each of these cached blocks, which keeps it from being reused."""
        for block in blocks:
            self._ref_counts[block] += 1
            self._evictable.pop(block, None)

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
            if block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)
