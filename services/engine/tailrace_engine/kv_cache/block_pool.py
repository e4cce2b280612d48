"""The KV block pool and its prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Reference-counted blocks. A free block keeps its content until its turn for reuse comes."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._references: list[int] = []  # grows as blocks are first used
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._references) - len(self._empty) - len(self._evictable)

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    def allocate(self) -> int:
        """Prefer a block that holds nothing, then untouched memory, then the oldest cached one."""
        if self._empty:
            block = self._empty.pop()
        elif len(self._references) < self.num_blocks:
            block = len(self._references)
            self._references.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._references[block] = 1
        return block

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def count_used(self, blocks: list[int]) -> int:
        return sum(self._references[block] > 0 for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._evictable.pop(block, None)

    def cache(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def release(self, blocks: list[int]) -> None:
        # Backwards, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
