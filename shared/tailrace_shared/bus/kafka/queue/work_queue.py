"""Works on a topic's records in any order, so that none is lost when a group member dies."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from tailrace_shared.bus.kafka.queue.offsets import NO_COMMIT, Commit
from tailrace_shared.bus.kafka.queue.partition_state import PartitionState
from tailrace_shared.bus.kafka.records import Record


class Group(Protocol):
    """A member of a consumer group. The coroutines try until they succeed or are cancelled."""

    async def committed(self, partitions: Collection[int]) -> Mapping[int, Commit]: ...

    async def commit(self, generation: int, commits: Mapping[int, Commit]) -> None:
        """Succeeds only while `generation` is the group's, and the topic is the same one."""

    async def spans(self, partitions: Collection[int]) -> Mapping[int, range]:
        """The offsets that each partition holds."""

    def seek(self, partition: int, offset: int) -> None: ...

    def pause(self, partition: int, paused: bool) -> None: ...


@dataclass(slots=True, eq=False)
class WorkItem:
    record: Record
    queue: "WorkQueue"
    generation: int
    inherited: bool  # an earlier owner may have begun it
    tenant: str = ""

    def close(self) -> None:
        """Call this once the work's result is stored. After `abandon` it does nothing."""
        self.queue.close(self)


class Handler(Protocol):
    def begin(self, item: WorkItem) -> None:
        """Must not close the item before it returns."""

    def confirm(self, item: WorkItem) -> None:
        """The item is committed as open: its next owner will know that it was begun."""

    def abandon(self, item: WorkItem) -> None:
        """The partition went to someone else, who inherits the item."""

    def orphan(self, item: WorkItem) -> None:
        """The topic was deleted, so nobody will inherit the item, and nothing will confirm it."""


@dataclass(frozen=True)
class Sharing:
    """How tenants share a queue. By default it is first in, first out."""

    tenant_of: Callable[[Record], str] = lambda record: ""
    may_overtake: Callable[[], bool] = lambda: False
    look_ahead_bytes: int = 0


class WorkQueue:
    """Holds no connection: a consumer calls `assign`, `revoke` and `feed`."""

    def __init__(self, handler: Handler, capacity: int, sharing: Sharing | None = None) -> None:
        self.lanes: dict[int, PartitionState[WorkItem]] = {}
        self.joined = asyncio.Event()
        self._handler = handler
        self._capacity = capacity
        self._sharing = sharing or Sharing()
        self._open = Counter[str]()  # items, by tenant
        self._group: Group | None = None  # None during a rebalance
        self._generation: int | None = None
        self._unconfirmed: list[WorkItem] = []
        self._changed: set[PartitionState[WorkItem]] = set()
        self._to_commit = asyncio.Event()
        self._committed = asyncio.Event()
        self._committer: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        return sum(lane.backlog for lane in self.lanes.values())

    @property
    def is_full(self) -> bool:
        """Whether records wait for open ones to be closed."""
        return any(lane.waiting for lane in self.lanes.values())

    def note_end(self, partition: int, span: range) -> None:
        if lane := self.lanes.get(partition):
            lane.end = lane.unseen + len(range(max(lane.unseen, span.start), span.stop))

    def assign(
        self, group: Group, generation: int, partitions: Collection[int], tasks: asyncio.TaskGroup
    ) -> None:
        self.revoke()
        # If a generation went by unseen, someone else may have owned a partition during it.
        keep = partitions if self._generation == generation - 1 else ()
        self._drop([each for each in self.lanes if each not in keep], self._handler.abandon)
        self._group = group
        self._generation = generation
        for partition in partitions:
            if lane := self.lanes.get(partition):
                self._open_lane(group, lane)  # a commit that was cut short may not have landed
            else:
                group.seek(partition, 0)  # or the consumer would look for a position itself
                group.pause(partition, True)
        self._committer = tasks.create_task(self._own(group, generation, partitions))

    def revoke(self) -> None:
        """Work goes on, since most partitions come back. Nothing is begun or committed."""
        self._group = None
        if self._committer:
            self._committer.cancel()

    def leave(self) -> None:
        self.revoke()
        self._drop(list(self.lanes), self._handler.abandon)

    def forget_topic(self) -> None:
        """It was deleted. A new topic of its name has nothing to do with these offsets."""
        self.revoke()
        self._drop(list(self.lanes), self._handler.orphan)

    def restart_at(self, partition: int, span: range) -> int:
        """A fetch fell outside `span`, which is all that the log holds. Count the records lost."""
        lane = self.lanes.get(partition)
        if not (self._group and lane):
            return 0
        lost = 0
        if lane.position < span.start:
            lost = lane.skip_to(span.start)
        else:  # the offsets are another log's, and say nothing of this one
            self._drop([partition], self._handler.abandon)
            lane = PartitionState(partition, span.start, span.start, inherited_below=span.stop)
        self._open_lane(self._group, lane)
        return lost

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
            # An open offset that is passed without being met was removed by compaction.
            while lane.unread and lane.unread[-1] <= record.offset:
                if lane.unread.pop() == record.offset:
                    self._begin(lane, record, self._sharing.tenant_of(record), inherited=True)
            if record.offset >= lane.unseen:
                lane.add(self._sharing.tenant_of(record), record)
        wanted = lane.unread[-1] if lane.unread else lane.unseen
        if wanted > lane.position:
            lane.position = wanted
            self._group.seek(partition, wanted)
        self._fill()

    def close(self, item: WorkItem) -> None:
        if self._holds(item):
            lane = self.lanes[item.record.partition]
            del lane.items[item.record.offset]
            self._count_out(item)
            self._touch(lane)
            self._fill()

    def _fill(self) -> None:
        """Begin waiting records as far as there is room, and fetch only what can be of use."""
        if not self._group:
            return
        may_overtake = self.is_full and self._sharing.may_overtake()
        while choice := self._choose(may_overtake=may_overtake):
            lane, tenant = choice
            record = lane.take(tenant)
            self._begin(lane, record, tenant, inherited=record.offset < lane.inherited_below)
        held = sum(lane.waiting_bytes for lane in self.lanes.values())
        looks_ahead = may_overtake and held < self._sharing.look_ahead_bytes
        for lane in self.lanes.values():
            paused = bool(lane.waiting) and not looks_ahead
            if paused != lane.paused:
                lane.paused = paused
                self._group.pause(lane.partition, paused)

    def _choose(self, *, may_overtake: bool) -> tuple[PartitionState[WorkItem], str] | None:
        """The oldest record of the tenant that has the fewest open."""
        heads = [
            (self._open[tenant], line[0].timestamp, lane.partition, tenant)
            for lane in self.lanes.values()
            for tenant, line in lane.waiting.items()
            if may_overtake or lane.is_in_turn(line[0])
        ]
        if not heads:
            return None
        own, _, partition, tenant = min(heads)
        # A tenant below its share gets in though the queue is full, or it would wait for a flood.
        is_below_share = own * len(self._open) < self._capacity
        if is_below_share or self._open.total() < self._capacity:
            return self.lanes[partition], tenant
        return None

    def _begin(
        self, lane: PartitionState[WorkItem], record: Record, tenant: str, *, inherited: bool
    ) -> None:
        assert self._generation is not None
        item = lane.items[record.offset] = WorkItem(
            record, self, self._generation, inherited, tenant
        )
        self._open[tenant] += 1
        # An inherited item is committed too, which proves that what was read was still ours.
        self._unconfirmed.append(item)
        self._touch(lane)
        self._handler.begin(item)

    def _count_out(self, item: WorkItem) -> None:
        self._open[item.tenant] -= 1
        if not self._open[item.tenant]:
            del self._open[item.tenant]

    def _open_lane(self, group: Group, lane: PartitionState[WorkItem]) -> None:
        self.lanes[lane.partition] = lane
        group.seek(lane.partition, lane.position)
        group.pause(lane.partition, lane.paused)
        self._touch(lane)

    def _touch(self, lane: PartitionState[WorkItem]) -> None:
        self._changed.add(lane)
        self._to_commit.set()

    def _holds(self, item: WorkItem) -> bool:
        lane = self.lanes.get(item.record.partition)
        return lane is not None and lane.items.get(item.record.offset) is item

    def _drop(self, partitions: Iterable[int], tell: Callable[[WorkItem], None]) -> None:
        for partition in partitions:
            lane = self.lanes.pop(partition)
            self._changed.discard(lane)
            for item in lane.items.values():
                self._count_out(item)
                tell(item)

    async def _take_over(self, group: Group, partitions: Collection[int]) -> None:
        commits = await group.committed(partitions)
        unclear = [p for p, commit in commits.items() if commit.overtaken or commit == NO_COMMIT]
        spans = await group.spans(unclear) if unclear else {}
        for partition, commit in commits.items():
            if commit == NO_COMMIT:  # what expired before anyone read this topic is no loss
                commit = Commit.of(spans[partition].start, [])
            inherited_below = spans[partition].stop if commit.overtaken else 0
            self._open_lane(group, PartitionState.after(partition, commit, inherited_below))

    async def _own(self, group: Group, generation: int, partitions: Collection[int]) -> None:
        if gained := [partition for partition in partitions if partition not in self.lanes]:
            await self._take_over(group, gained)
        self.joined.set()
        self._fill()
        while True:
            await self._to_commit.wait()
            self._to_commit.clear()
            commits = {lane.partition: lane.commit() for lane in self._changed}
            self._changed = set()
            count = len(self._unconfirmed)
            if commits:
                await group.commit(generation, commits)
            confirmed = self._unconfirmed[:count]
            del self._unconfirmed[:count]
            for item in filter(self._holds, confirmed):
                self._handler.confirm(item)
            if not self._to_commit.is_set():
                self._committed.set()
