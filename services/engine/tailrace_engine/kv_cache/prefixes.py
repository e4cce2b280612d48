"""Finds the longest prefix that a request can go on from, in any cache that can be asked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.layout import Windows

Key = tuple[int, bytes]  # a group of layers, and the hash of a block
IsCached = Callable[[Key], bool]

STATES = -1  # the group of a snapshot, whose hash is that of the last block before it


class Prefix(NamedTuple):
    """Both lengths count blocks."""

    length: int
    branch_point: int  # the length that it would have, with a snapshot of the state there


@dataclass(frozen=True)
class PrefixFinder:
    block_size: int
    windows: Windows
    needs_snapshot: bool

    def find(self, hashes: BlockHashes, max_length: int, is_cached: IsCached) -> Prefix:
        length = self._find_blocks(hashes, max_length, is_cached)
        branch_point = length
        while self.needs_snapshot and length and not is_cached((STATES, hashes[length - 1])):
            while length and not is_cached((STATES, hashes[length - 1])):
                length -= 1
            length = self._find_blocks(hashes, length, is_cached)
        return Prefix(length, branch_point)

    def keys(self, hashes: BlockHashes, length: int) -> list[Key]:
        """Return all that a prefix of so many blocks needs, in the order of its tokens."""
        firsts = [self.first_needed(window, length) for window in self.windows]
        keys = [
            (group, hashes[index])
            for index in range(length)
            for group, first in enumerate(firsts)
            if index >= first
        ]
        if self.needs_snapshot and length:
            keys.append((STATES, hashes[length - 1]))
        return keys

    def first_needed(self, window: int | None, length: int) -> int:
        """Return the index of the first block that a group needs of a prefix."""
        first = self.first_visible(window, length * self.block_size)
        # A window of one token needs no block, but only a prefix that was computed is a hit.
        return max(0, min(first, length - 1))

    def first_visible(self, window: int | None, position: int) -> int:
        """Return the index of the first block that the token at `position` attends to."""
        if window is None:
            return 0
        return max(0, position - window + 1) // self.block_size

    def _find_blocks(self, hashes: BlockHashes, length: int, is_cached: IsCached) -> int:
        group = 0
        while group < len(self.windows):
            found = self._find_in_group(group, hashes, length, is_cached)
            # A shorter prefix needs other blocks in each window, so earlier groups are asked again.
            group = 0 if group and found < length else group + 1
            length = found
        return length

    def _find_in_group(
        self, group: int, hashes: BlockHashes, length: int, is_cached: IsCached
    ) -> int:
        while True:
            first = self.first_needed(self.windows[group], length)
            end = first
            while end < length and is_cached((group, hashes[end])):
                end += 1
            if first == 0 or end == length:
                return end
            length = end  # every length in between needs the missing block too
