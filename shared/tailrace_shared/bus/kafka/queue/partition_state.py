"""One partition of a work queue: which of its records are open, which wait, and what to commit."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tailrace_shared.bus.kafka.queue.offsets import Commit, always_fits
from tailrace_shared.bus.kafka.records import Record

Item = TypeVar("Item")
RECORD_OVERHEAD_BYTES = 400  # the memory of the Python objects around a record's value


@dataclass(slots=True, eq=False)
class PartitionState(Generic[Item]):
    partition: int
    fetch_offset: int  # the next offset to fetch
    first_new: int  # the first offset that is neither done, open nor waiting
    # The offsets that earlier owners left open and that are not fetched yet, highest first.
    left_open: list[int] = field(default_factory=list)
    inherited_below: int = 0  # earlier owners may have begun any record below this offset
    paused: bool = False
    end_offset: int = 0  # of the partition, when it was last checked
    open_items: dict[int, Item] = field(default_factory=dict)  # by offset
    # For each tenant, the records that are fetched and not begun, in order.
    waiting: dict[str, deque[Record]] = field(default_factory=dict)
    waiting_bytes: int = 0
    _begun_below: int = 0  # one past the highest offset that this owner took from `waiting`

    @classmethod
    def from_commit(
        cls, partition: int, commit: Commit, *, inherited_below: int
    ) -> "PartitionState[Item]":
        left_open = commit.open_offsets()
        return cls(
            partition,
            fetch_offset=min(left_open, default=commit.offset),
            first_new=commit.offset,
            left_open=left_open,
            inherited_below=inherited_below,
        )

    @property
    def first_not_begun(self) -> int:
        return min((records[0].offset for records in self.waiting.values()), default=self.first_new)

    @property
    def backlog(self) -> int:
        """How many records are not begun, whether they wait here or in Kafka."""
        num_waiting = sum(len(records) for records in self.waiting.values())
        return num_waiting + max(0, self.end_offset - self.first_new)

    def to_commit(self) -> Commit:
        offset = self.first_not_begun
        out_of_order = max(self._begun_below, self.inherited_below) > offset
        return Commit.of(offset, [*self.open_items, *self.left_open], out_of_order=out_of_order)

    def can_begin_in_order(self, record: Record) -> bool:
        """Whether the record is next, and the commit would have room to list it as open."""
        oldest = next(iter(self.open_items), record.offset)
        fits = always_fits(count=len(self.open_items) + 1, span=abs(record.offset - oldest) + 1)
        return fits and record.offset == self.first_not_begun

    def add_waiting(self, tenant: str, record: Record) -> None:
        self.waiting.setdefault(tenant, deque()).append(record)
        self.waiting_bytes += size_of(record)
        self.first_new = record.offset + 1

    def take_waiting(self, tenant: str) -> Record:
        """Remove the tenant's oldest waiting record. The caller must begin it."""
        record = self.waiting[tenant].popleft()
        if not self.waiting[tenant]:
            del self.waiting[tenant]
        self.waiting_bytes -= size_of(record)
        self._begun_below = max(self._begun_below, record.offset + 1)
        return record

    def skip_to(self, start: int) -> int:
        """Go on from `start`, where the log now begins. Return how many needed records are gone."""
        surviving = [offset for offset in self.left_open if offset >= start]
        num_lost = len(self.left_open) - len(surviving) + max(0, start - self.first_new)
        self.left_open = surviving
        self.first_new = max(self.first_new, start)
        self.fetch_offset = start
        return num_lost


def size_of(record: Record) -> int:
    return len(record.value or b"") + RECORD_OVERHEAD_BYTES
