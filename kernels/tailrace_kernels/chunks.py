"""The host's own knowledge of a step, from which a back end divides the work among its programs."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_kernels.copies import upload_into

Ints = NDArray[np.int32]


class Chunks(NamedTuple):
    """The first five have an entry for each request of a step, and for each token of padding."""

    first_tokens: Ints  # the index of the chunk's first token in the batch
    rows: Ints
    starts: Ints  # that token's position
    sizes: Ints
    num_tentative: Ints  # so many of its last tokens are; see `Batch.tentative`
    # As in `Batch`, these have an entry for each token. None stands for zeros.
    num_ahead: Ints | None = None
    num_behind: Ints | None = None

    @classmethod
    def empty(cls) -> "Chunks":
        none = np.zeros(0, np.int32)
        return cls.of_decodes(none, none, none)

    @classmethod
    def of_tokens(cls, rows: Ints, positions: Ints, is_tentative: Ints) -> "Chunks":
        continues = (rows[1:] == rows[:-1]) & (positions[1:] == positions[:-1] + 1)
        borders = np.concatenate([[True], ~continues, [True]]).nonzero()[0].astype(np.int32)
        firsts = borders[:-1]
        num_tentative = np.add.reduceat(is_tentative, firsts, dtype=np.int32)
        return cls(firsts, rows[firsts], positions[firsts], borders[1:] - firsts, num_tentative)

    @classmethod
    def of_decodes(cls, rows: Ints, positions: Ints, is_tentative: Ints) -> "Chunks":
        """This is a quicker `of_tokens`, for when each token is a chunk."""
        indexes = np.arange(len(rows), dtype=np.int32)
        return cls(indexes, rows, positions, np.ones(len(rows), np.int32), is_tentative)


class BatchLimits(NamedTuple):
    """What every batch of one size has in common, and so all that a captured pass may rely on."""

    tokens: int
    max_chunks: int

    def count_chunks(self, min_size: int = 1) -> int:
        """Return the most chunks of at least `min_size` tokens that there can be."""
        return min(self.max_chunks, self.tokens // min_size)


class Planner(Hashable, Protocol):
    """Makes one kind of work list. Layers with equal planners share a list."""

    def shape(self, limits: BatchLimits) -> tuple[int, ...]:
        """Only its first dim may depend on the batch's size, and it must not shrink with it."""

    def has_work(self, largest_size: int) -> bool:
        """Return False if the list stays empty when no chunk is larger than this."""

    def fill(self, work: Ints, chunks: Chunks) -> None:
        """`work` comes full of zeros."""


class WorkLists:
    """Keeps each work list that an op has asked for up to date, at a fixed address on the device.

    So a captured forward pass reads the lists of the step for which it is replayed.
    """

    def __init__(self, device: torch.device, largest: BatchLimits) -> None:
        self._chunks: Chunks | None = None
        self._find_chunks: Callable[[], Chunks] = Chunks.empty
        self._device = device
        self._largest = largest
        self._lists: dict[Planner, Tensor] = {}
        self._filled: set[Planner] = set()  # those whose lists are not all zeros

    @property
    def chunks(self) -> Chunks:
        if self._chunks is None:
            self._chunks = self._find_chunks()
        return self._chunks

    def update(self, find_chunks: Callable[[], Chunks]) -> None:
        """Call it before each step. A back end that has no lists never needs the chunks."""
        self._chunks = None
        self._find_chunks = find_chunks
        if self._lists:
            self._refill(self._lists)

    def get(self, planner: Planner, tokens: int) -> Tensor:
        """Return the list for a batch of `tokens`. A planner's first call cannot be captured."""
        if planner not in self._lists:
            shape = planner.shape(self._largest)
            self._lists[planner] = torch.zeros(shape, dtype=torch.int32, device=self._device)
            self._refill({planner: self._lists[planner]})
        limits = self._largest._replace(tokens=tokens)
        return self._lists[planner][: planner.shape(limits)[0]]

    def _refill(self, lists: dict[Planner, Tensor]) -> None:
        limits = self._largest._replace(tokens=int(self.chunks.sizes.sum()))
        largest_size = self.chunks.sizes.max(initial=0)
        for planner, on_device in lists.items():
            if not planner.has_work(largest_size):
                if planner in self._filled:
                    on_device.zero_()
                    self._filled.remove(planner)
                continue
            self._filled.add(planner)
            work = np.zeros(planner.shape(limits), np.int32)
            planner.fill(work, self.chunks)
            upload_into(on_device[: len(work)], work)


def find_work_lists(
    rows: Tensor,
    positions: Tensor,
    tentative: Tensor | None,
    num_ahead: Tensor | None = None,
    num_behind: Tensor | None = None,
) -> WorkLists:
    """Return the lists of a batch that came without any. This waits for the device."""

    def on_host(tensor: Tensor | None) -> Ints:
        return np.zeros(len(rows), np.int32) if tensor is None else tensor.cpu().numpy()

    chunks = Chunks.of_tokens(on_host(rows), on_host(positions), on_host(tentative))
    chunks = chunks._replace(num_ahead=on_host(num_ahead), num_behind=on_host(num_behind))
    lists = WorkLists(rows.device, BatchLimits(len(rows), len(chunks.rows)))
    lists.update(lambda: chunks)
    return lists
