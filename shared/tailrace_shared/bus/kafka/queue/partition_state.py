"""One partition of a work queue: which of its records are open, which wait, and what to commit."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tailrace_shared.bus.kafka.queue.offsets import Commit, surely_fits
from tailrace_shared.bus.kafka.records import Record

T = TypeVar("T")
RECORD_OVERHEAD_BYTES = 400  # of the Python objects around a value


@dataclass(slots=True, eq=False)
class PartitionState(Generic[T]):
    partition: int
    position: int  # the next offset to fetch
    unseen: int  # the first offset that neither an earlier owner nor this one has dealt with
    unread: list[int] = field(default_factory=list)  # left open by earlier owners, highest first
    inherited_below: int = 0  # earlier owners may have begun any record below this
    paused: bool = False
    end: int = 0  # of the partition, when it was last looked at
    items: dict[int, T] = field(default_factory=dict)  # the open records, by offset
    waiting: dict[str, deque[Record]] = field(default_factory=dict)  # fetched, by tenant
    waiting_bytes: int = 0
    _begun_below: int = 0

    @classmethod
    def after(cls, partition: int, commit: Commit, inherited_below: int) -> "PartitionState[T]":
        unread = commit.open_offsets()
        position = min(unread, default=commit.offset)
        return cls(partition, position, commit.offset, unread, inherited_below)

    @property
    def frontier(self) -> int:
        """The first offset that is not begun."""
        return min((line[0].offset for line in self.waiting.values()), default=self.unseen)

    @property
    def backlog(self) -> int:
        return sum(map(len, self.waiting.values())) + max(0, self.end - self.unseen)

    def commit(self) -> Commit:
        frontier = self.frontier
        overtaken = max(self._begun_below, self.inherited_below) > frontier
        return Commit.of(frontier, [*self.items, *self.unread], overtaken=overtaken)

    def is_in_turn(self, record: Record) -> bool:
        """Whether the commit could list it as open if it were begun now."""
        oldest = next(iter(self.items), record.offset)
        fits = surely_fits(len(self.items) + 1, abs(record.offset - oldest) + 1)
        return fits and record.offset == self.frontier

    def add(self, tenant: str, record: Record) -> None:
        self.waiting.setdefault(tenant, deque()).append(record)
        self.waiting_bytes += size_of(record)
        self.unseen = record.offset + 1

    def take(self, tenant: str) -> Record:
        record = self.waiting[tenant].popleft()
        if not self.waiting[tenant]:
            del self.waiting[tenant]
        self.waiting_bytes -= size_of(record)
        self._begun_below = max(self._begun_below, record.offset + 1)
        return record

    def skip_to(self, start: int) -> int:
        """The log now begins at `start`. Return how many records that were wanted are gone."""
        left = [offset for offset in self.unread if offset >= start]
        lost = len(self.unread) - len(left) + max(0, start - self.unseen)
        self.unread = left
        self.unseen = max(self.unseen, start)
        self.position = start
        return lost


def size_of(record: Record) -> int:
    return len(record.value or b"") + RECORD_OVERHEAD_BYTES
