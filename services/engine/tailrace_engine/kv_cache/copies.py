"""Copies to and from the pool's blocks. A step makes them in order, before its forward pass."""

from typing import Any, NamedTuple

BlockData = Any  # a block's bytes on the host, as a NumPy array


class StateCopy(NamedTuple):
    """Copy a row's recurrent states to these blocks, or from them."""

    row: int
    blocks: list[int]
    is_save: bool


class BlockLoad(NamedTuple):
    """Fill these blocks from the host."""

    blocks: list[int]
    data: list[BlockData]


class BlockSave(NamedTuple):
    """Copy these blocks to the host. The step's result holds their data."""

    blocks: list[int]


Copy = StateCopy | BlockLoad | BlockSave
