"""Host memory that costs nothing until it is touched, on huge pages where the system has them."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

HUGE_PAGE = 2 << 20
CACHE_LINE = 64


def reserve(size: int, *, huge: bool = True) -> NDArray[np.uint8]:
    """Return `size` zeroed bytes that start on a huge page's border."""
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    return memory[start : start + size]


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, *, huge: bool = True) -> Tensor:
    memory = reserve(math.prod(shape) * dtype.itemsize, huge=huge)
    return torch.from_numpy(memory).view(dtype).view(shape)


class Arena:
    """Lays buffers end to end, so that small ones share huge pages."""

    CHUNK = 64 << 20

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = reserve(max(size, self.CHUNK))
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken


class Scratch:
    """Float32 buffers that are handed out again once no tensor refers to them.

    Every layer then writes to the same few, which stay in the CPU's caches and never page-fault.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)

    def take(self, rows: int, width: int) -> Tensor:
        size = width << (rows - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else self._arena.take(4 * size).view(np.float32)
        lease = buffer[: rows * width].reshape(rows, width)
        weakref.finalize(lease, free.append, buffer).atexit = False
        return torch.from_numpy(lease)
