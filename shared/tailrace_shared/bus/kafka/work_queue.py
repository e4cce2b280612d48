"""Works on a topic's records in any order, so that none is lost when a group member dies."""

import asyncio
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tailrace_shared.bus.kafka.ledger import MAX_OPEN, Commit
from tailrace_shared.bus.kafka.records import Record


class Group(Protocol):
    """A member of a consumer group. The coroutines try until they succeed or are cancelled."""

    async def committed(self, partitions: Collection[int]) -> Mapping[int, Commit]: ...

    async def commit(self, generation: int, commits: Mapping[int, Commit]) -> None:
        """Succeeds only while `generation` is the group's."""

    def seek(self, partition: int, offset: int) -> None: ...

    def pause(self, partition: int, paused: bool) -> None: ...


@dataclass(slots=True, eq=False)
class Item:
    record: Record
    queue: "WorkQueue"
    generation: int
    inherited: bool  # an earlier owner began it

    def close(self) -> None:
        """Call this once the work's result is stored. After `abandon` it does nothing."""
        self.queue.close(self)


class Handler(Protocol):
    def begin(self, item: Item) -> None:
        """Must not close the item before it returns."""

    def confirm(self, item: Item) -> None:
        """The item is committed as open: its next owner will know that it was begun."""

    def abandon(self, item: Item) -> None:
        """The partition went to someone else, who inherits the item."""


@dataclass(slots=True, eq=False)
class Lane:
    """One partition that this member owns."""

    partition: int
    frontier: int  # the first offset never started
    unread: list[int]  # open offsets of earlier owners, highest first
    position: int  # the next offset to fetch
    end: int = 0  # of the partition, when it was last looked at
    items: dict[int, Item] = field(default_factory=dict)
    backlog: deque[Record] = field(default_factory=deque)

    def commit(self) -> Commit:
        return Commit.of(self.frontier, [*self.items, *self.unread])


class WorkQueue:
    """Holds no connection: a consumer calls `assign`, `revoke` and `feed`."""

    def __init__(self, handler: Handler, capacity: int) -> None:
        self.lanes: dict[int, Lane] = {}
        self.joined = asyncio.Event()
        self._handler, self._capacity = handler, capacity
        self._group: Group | None = None  # None during a rebalance
        self._generation: int | None = None
        self._unconfirmed: list[Item] = []
        self._changed: set[Lane] = set()
        self._to_commit, self._committed = asyncio.Event(), asyncio.Event()
        self._committer: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        return sum(max(0, lane.end - lane.frontier) for lane in self.lanes.values())

    def note_end(self, partition: int, span: range) -> None:
        if lane := self.lanes.get(partition):
            lane.end = lane.frontier + len(range(max(lane.frontier, span.start), span.stop))

    def assign(
        self, group: Group, generation: int, partitions: Collection[int], tasks: asyncio.TaskGroup
    ) -> None:
        self.revoke()
        # If a generation went by unseen, someone else may have owned a partition during it.
        self._abandon(keep=partitions if self._generation == generation - 1 else ())
        self._group, self._generation = group, generation
        for partition in partitions:
            if lane := self.lanes.get(partition):
                group.seek(partition, lane.position)
                self._touch(lane)  # a commit that was cut short may not have landed
            group.pause(partition, not lane or bool(lane.backlog))
        self._committer = tasks.create_task(self._own(group, generation, partitions))

    def revoke(self) -> None:
        """Work goes on, since most partitions come back. Nothing is begun or committed."""
        self._group = None
        if self._committer:
            self._committer.cancel()

    def leave(self) -> None:
        self.revoke()
        self._abandon(keep=())

    def stop_taking(self) -> None:
        self._capacity = 0

    async def flush(self) -> None:
        """Wait until what is closed now is committed."""
        self._committed.clear()
        self._to_commit.set()
        await self._committed.wait()

    def feed(self, partition: int, records: Iterable[Record]) -> None:
        if not (self._group and (lane := self.lanes.get(partition))):
            return
        for record in records:
            if record.offset < lane.position:
                continue
            lane.position = record.offset + 1
            # An open offset that is passed without being met was deleted by retention.
            while lane.unread and lane.unread[-1] <= record.offset:
                if lane.unread.pop() == record.offset:
                    self._begin(lane, record, inherited=True)
            if record.offset >= lane.frontier:
                lane.backlog.append(record)
        if (wanted := lane.unread[-1] if lane.unread else lane.frontier) > lane.position:
            lane.position = wanted
            self._group.seek(partition, wanted)
        self._fill()
        if lane.backlog:
            self._group.pause(partition, True)

    def close(self, item: Item) -> None:
        if self._holds(item):
            lane = self.lanes[item.record.partition]
            del lane.items[item.record.offset]
            self._touch(lane)
            self._fill()

    def _fill(self) -> None:
        """Begin waiting records, oldest first, as far as there is room."""
        lanes = self.lanes.values()
        room = self._capacity - sum(len(lane.items) for lane in lanes)
        while self._group and room > 0:
            ready = [lane for lane in lanes if lane.backlog and len(lane.items) < MAX_OPEN]
            if not ready:
                return
            lane = min(ready, key=lambda each: each.backlog[0].timestamp)
            record = lane.backlog.popleft()
            lane.frontier, room = record.offset + 1, room - 1
            self._begin(lane, record, inherited=False)
            if not lane.backlog:
                self._group.pause(lane.partition, False)

    def _begin(self, lane: Lane, record: Record, *, inherited: bool) -> None:
        assert self._generation is not None
        item = lane.items[record.offset] = Item(record, self, self._generation, inherited)
        # An inherited item is committed too, which proves that what was read was still ours.
        self._unconfirmed.append(item)
        self._touch(lane)
        self._handler.begin(item)

    def _touch(self, lane: Lane) -> None:
        self._changed.add(lane)
        self._to_commit.set()

    def _holds(self, item: Item) -> bool:
        lane = self.lanes.get(item.record.partition)
        return lane is not None and lane.items.get(item.record.offset) is item

    def _abandon(self, keep: Collection[int]) -> None:
        for partition in [each for each in self.lanes if each not in keep]:
            lane = self.lanes.pop(partition)
            self._changed.discard(lane)
            for item in lane.items.values():
                self._handler.abandon(item)

    async def _own(self, group: Group, generation: int, partitions: Collection[int]) -> None:
        if gained := [partition for partition in partitions if partition not in self.lanes]:
            for partition, commit in (await group.committed(gained)).items():
                unread = commit.open_offsets()
                position = min(unread, default=commit.offset)
                self.lanes[partition] = Lane(partition, commit.offset, unread, position)
                group.seek(partition, position)
                group.pause(partition, False)
        self.joined.set()
        self._fill()
        while True:
            await self._to_commit.wait()
            self._to_commit.clear()
            changed, self._changed, count = self._changed, set(), len(self._unconfirmed)
            if changed:
                await group.commit(generation, {lane.partition: lane.commit() for lane in changed})
            confirmed, self._unconfirmed = self._unconfirmed[:count], self._unconfirmed[count:]
            for item in filter(self._holds, confirmed):
                self._handler.confirm(item)
            if not self._to_commit.is_set():
                self._committed.set()
