"""Host memory that is committed only when it is first touched, on huge pages if possible."""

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
    """Return `size` zeroed bytes that are aligned to a huge page."""
    pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        # Huge pages only add speed, and not every system has them.
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    return memory[start : start + size]


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, *, huge: bool = True) -> Tensor:
    memory = reserve(math.prod(shape) * dtype.itemsize, huge=huge)
    return torch.from_numpy(memory).view(dtype).view(shape)


class Arena:
    """Allocates buffers one after another, so that small ones share huge pages."""

    CHUNK = 64 << 20

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = reserve(max(size, self.CHUNK))
        taken = self._rest[:size]
        aligned_size = size + -size % CACHE_LINE
        self._rest = self._rest[aligned_size:]
        return taken


class Scratch:
    """Float32 buffers that are reused once no tensor refers to them.

    Every layer then writes to the same few buffers, which stay in the CPU's caches.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._free: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._addresses: set[int] = set()

    def take(self, rows: int, width: int) -> Tensor:
        # Rows are rounded up to a power of two, so that batches of similar sizes share buffers.
        size = width << (rows - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else self._allocate(size)
        array = buffer[: rows * width].reshape(rows, width)
        # The tensor and all its views keep `array` alive.
        weakref.finalize(array, free.append, buffer).atexit = False
        return torch.from_numpy(array)

    def owns(self, tensor: Tensor) -> bool:
        """Return whether `tensor` came from `take`, or is a view of one that did."""
        return tensor.untyped_storage().data_ptr() in self._addresses

    def _allocate(self, size: int) -> NDArray[np.float32]:
        buffer = self._arena.take(4 * size).view(np.float32)
        self._addresses.add(buffer.ctypes.data)
        return buffer
