"""Works on a topic's records in any order, and loses none when a consumer of the group dies.

A record *waits* once it is fetched, is *open* from `Handler.begin` on, and is *done* after
`WorkItem.close`. Kafka commits only one offset for a partition, so the commit's metadata lists the
open records below it (see offsets.py).

The queue promises:
- A record that is not committed as done is begun again by the partition's next owner. So each
  record is begun at least once, and may be begun more often.
- An item is `inherited` whenever an earlier owner's item for that record was confirmed.
- `Handler.confirm` follows a commit in the group's current generation. A *zombie*, a consumer that
  has lost its partitions and does not know it yet, therefore gets no more confirmations.
- Open items carry on through a rebalance if their partition stays with this consumer.

The handler must:
- Close an item only after its result is stored. Otherwise a crash loses the result for good.
- Close every item that is not abandoned. One that stays open uses up capacity for ever, and each
  later owner begins it again.
- Hold back, until `confirm`, any output that a later owner has to know of. Otherwise that owner
  sees the record as new, and starts over beside the earlier output.
- Stop work on an item at `abandon`, since another consumer is about to begin it.
- Neither block nor raise. Everything here runs on the event loop, as the group's heartbeats do.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

from tailrace_shared.bus.kafka.queue.offsets import NO_COMMIT, Commit
from tailrace_shared.bus.kafka.queue.partition_state import PartitionState
from tailrace_shared.bus.kafka.records import Record


class GroupConsumer(Protocol):
    """What the queue needs of Kafka. The coroutines retry until they succeed or are cancelled."""

    async def committed(self, partitions: Collection[int]) -> Mapping[int, Commit]:
        """Each partition's last commit, or NO_COMMIT."""

    async def commit(self, generation: int, commits: Mapping[int, Commit]) -> None:
        """Must not return once the group has left `generation`, or the topic was deleted.

        No item is closed between the making of `commits` and the start of this call.
        """

    async def spans(self, partitions: Collection[int]) -> Mapping[int, range]:
        """The offsets that each partition holds."""

    def seek(self, partition: int, offset: int) -> None: ...

    def set_paused(self, partition: int, *, paused: bool) -> None: ...


@dataclass(slots=True, eq=False)
class WorkItem:
    """An open record."""

    record: Record
    queue: "WorkQueue"
    generation: int  # of the consumer group, when the item was begun
    inherited: bool  # whether an earlier owner may have begun the record
    tenant: str = ""

    def close(self) -> None:
        """Call this once the result is stored. On an abandoned or orphaned item it does nothing."""
        self.queue.close(self)


class Handler(Protocol):
    """Does the work. The module's docstring has its contract."""

    def begin(self, item: WorkItem) -> None:
        """Start work on the item. Close no item in this call: that would re-enter the queue."""

    def confirm(self, item: WorkItem) -> None:
        """The item is committed as open, so its next owner will know that it was begun."""

    def abandon(self, item: WorkItem) -> None:
        """The item's partition has gone to another consumer, which inherits the item."""

    def orphan(self, item: WorkItem) -> None:
        """The topic was deleted. Nobody will inherit the item, and nothing will confirm it."""


@dataclass(frozen=True)
class TenantSharing:
    """How tenants share a queue. With the defaults it is first in, first out."""

    tenant_of: Callable[[Record], str] = lambda record: ""
    # May return True only if every consumer in the group understands `Commit.out_of_order`.
    may_reorder: Callable[[], bool] = lambda: False
    look_ahead_bytes: int = 0  # how much a full queue fetches to find other tenants' records


class WorkQueue:
    """Holds no connection. A consumer drives it through `assign`, `revoke` and `feed`.

    At most `capacity` items are open, with two exceptions: the records that an earlier owner left
    open, and those of a tenant that has less than an equal share.
    """

    def __init__(
        self, handler: Handler, capacity: int, sharing: TenantSharing | None = None
    ) -> None:
        self.partitions: dict[int, PartitionState[WorkItem]] = {}
        self.joined = asyncio.Event()  # set once the first assignment's commits have been read
        self._handler = handler
        self._capacity = capacity
        self._sharing = sharing or TenantSharing()
        self._num_open = Counter[str]()  # by tenant
        self._consumer: GroupConsumer | None = None  # None during a rebalance
        self._generation: int | None = None
        self._unconfirmed: list[WorkItem] = []
        self._uncommitted: set[PartitionState[WorkItem]] = set()
        self._commit_needed = asyncio.Event()
        self._all_committed = asyncio.Event()
        self._committer: asyncio.Task[None] | None = None

    @property
    def backlog(self) -> int:
        """How many records of this consumer's partitions are not begun."""
        return sum(state.backlog for state in self.partitions.values())

    @property
    def is_full(self) -> bool:
        """Whether fetched records are waiting for open ones to be closed."""
        return any(state.waiting for state in self.partitions.values())

    def note_span(self, partition: int, span: range) -> None:
        """Record which offsets the partition holds now. Only `backlog` depends on it."""
        state = self.partitions.get(partition)
        if state:
            unfetched = range(max(state.first_new, span.start), span.stop)
            state.end_offset = state.first_new + len(unfetched)

    def assign(
        self,
        consumer: GroupConsumer,
        generation: int,
        partitions: Collection[int],
        tasks: asyncio.TaskGroup,
    ) -> None:
        """End a rebalance: in `generation`, the consumer owns exactly these partitions."""
        self.revoke()
        # If this consumer missed a generation, another may have owned its partitions in it.
        kept = partitions if self._generation == generation - 1 else ()
        lost = [partition for partition in self.partitions if partition not in kept]
        self._drop(lost, notify=self._handler.abandon)
        self._consumer = consumer
        self._generation = generation
        for partition in partitions:
            if partition in self.partitions:
                # This commits it again too, in case the rebalance interrupted its last commit.
                self._activate(consumer, self.partitions[partition])
            else:
                # Until its commit is read. With no position, the consumer would look for one.
                consumer.seek(partition, 0)
                consumer.set_paused(partition, paused=True)
        self._committer = tasks.create_task(self._run_generation(consumer, generation, partitions))

    def revoke(self) -> None:
        """Start a rebalance, during which nothing is begun or committed.

        Open items carry on, since most partitions come back.
        """
        self._consumer = None
        if self._committer:
            self._committer.cancel()

    def leave(self) -> None:
        """Give up every partition, and abandon the open items."""
        self.revoke()
        self._drop(list(self.partitions), notify=self._handler.abandon)

    def forget_topic(self) -> None:
        """The topic was deleted. Its offsets mean nothing in a new topic of the same name."""
        self.revoke()
        self._drop(list(self.partitions), notify=self._handler.orphan)

    def restart_at(self, partition: int, span: range) -> int:
        """Recover from a fetch outside `span`, the offsets that the partition holds.

        Returns how many records were deleted before they were read.
        """
        state = self.partitions.get(partition)
        if self._consumer is None or state is None:
            return 0
        num_lost = 0
        if state.fetch_offset < span.start:
            num_lost = state.skip_to(span.start)
        else:
            # The offsets lie past the end, so they belong to another log. Read this one afresh.
            self._drop([partition], notify=self._handler.abandon)
            state = PartitionState(
                partition, fetch_offset=span.start, first_new=span.start, inherited_below=span.stop
            )
        self._activate(self._consumer, state)
        return num_lost

    def stop_taking(self) -> None:
        """Begin no more of the waiting records."""
        self._capacity = 0

    async def flush(self) -> None:
        """Wait until every item that is closed by now is committed as done."""
        self._all_committed.clear()
        self._commit_needed.set()
        await self._all_committed.wait()

    def feed(self, partition: int, records: Iterable[Record]) -> None:
        """Take fetched records, in the order of their offsets, and begin those that have room."""
        state = self.partitions.get(partition)
        if self._consumer is None or state is None:
            return
        for record in records:
            if record.offset < state.fetch_offset:
                continue
            state.fetch_offset = record.offset + 1
            # An open offset that is passed without its record was removed by compaction.
            while state.left_open and state.left_open[-1] <= record.offset:
                if state.left_open.pop() == record.offset:
                    self._begin(state, record, self._sharing.tenant_of(record), inherited=True)
            if record.offset >= state.first_new:
                state.add_waiting(self._sharing.tenant_of(record), record)
        # Skip the records that earlier owners finished.
        next_needed = state.left_open[-1] if state.left_open else state.first_new
        if next_needed > state.fetch_offset:
            state.fetch_offset = next_needed
            self._consumer.seek(partition, next_needed)
        self._fill()

    def close(self, item: WorkItem) -> None:
        if self._is_open(item):
            state = self.partitions[item.record.partition]
            del state.open_items[item.record.offset]
            self._free_capacity(item)
            self._schedule_commit(state)
            self._fill()

    def _fill(self) -> None:
        """Begin waiting records while there is room, and pause the partitions that have enough."""
        if self._consumer is None:
            return
        may_reorder = self.is_full and self._sharing.may_reorder()
        while choice := self._choose_next(may_reorder=may_reorder):
            state, tenant = choice
            record = state.take_waiting(tenant)
            self._begin(state, record, tenant, inherited=record.offset < state.inherited_below)
        waiting_bytes = sum(state.waiting_bytes for state in self.partitions.values())
        looks_ahead = may_reorder and waiting_bytes < self._sharing.look_ahead_bytes
        for state in self.partitions.values():
            paused = bool(state.waiting) and not looks_ahead
            if paused != state.paused:
                state.paused = paused
                self._consumer.set_paused(state.partition, paused=paused)

    def _choose_next(self, *, may_reorder: bool) -> tuple[PartitionState[WorkItem], str] | None:
        """Pick the tenant with the fewest open items, and the partition with its oldest record.

        None if nothing waits, or there is no room.
        """
        candidates = [
            (self._num_open[tenant], records[0].timestamp, state.partition, tenant)
            for state in self.partitions.values()
            for tenant, records in state.waiting.items()
            if may_reorder or state.can_begin_in_order(records[0])
        ]
        if not candidates:
            return None
        num_open, _, partition, tenant = min(candidates)
        # A tenant below its share may exceed the capacity, or it would wait behind another's flood.
        is_below_share = num_open * len(self._num_open) < self._capacity
        if is_below_share or self._num_open.total() < self._capacity:
            return self.partitions[partition], tenant
        return None

    def _begin(
        self, state: PartitionState[WorkItem], record: Record, tenant: str, *, inherited: bool
    ) -> None:
        assert self._generation is not None
        item = WorkItem(record, self, self._generation, inherited=inherited, tenant=tenant)
        state.open_items[record.offset] = item
        self._num_open[tenant] += 1
        # An inherited item waits for a commit too, which proves that the partition is still ours.
        self._unconfirmed.append(item)
        self._schedule_commit(state)
        self._handler.begin(item)

    def _free_capacity(self, item: WorkItem) -> None:
        self._num_open[item.tenant] -= 1
        if not self._num_open[item.tenant]:
            del self._num_open[item.tenant]

    def _activate(self, consumer: GroupConsumer, state: PartitionState[WorkItem]) -> None:
        """Make the consumer fetch the partition from where `state` says, and commit the state."""
        self.partitions[state.partition] = state
        consumer.seek(state.partition, state.fetch_offset)
        consumer.set_paused(state.partition, paused=state.paused)
        self._schedule_commit(state)

    def _schedule_commit(self, state: PartitionState[WorkItem]) -> None:
        self._uncommitted.add(state)
        self._commit_needed.set()

    def _is_open(self, item: WorkItem) -> bool:
        state = self.partitions.get(item.record.partition)
        return state is not None and state.open_items.get(item.record.offset) is item

    def _drop(self, partitions: Iterable[int], *, notify: Callable[[WorkItem], None]) -> None:
        for partition in partitions:
            state = self.partitions.pop(partition)
            self._uncommitted.discard(state)
            for item in state.open_items.values():
                self._free_capacity(item)
                notify(item)

    async def _run_generation(
        self, consumer: GroupConsumer, generation: int, partitions: Collection[int]
    ) -> None:
        """Take over the new partitions, then commit each change until `revoke` cancels this."""
        gained = [partition for partition in partitions if partition not in self.partitions]
        if gained:
            await self._take_over(consumer, gained)
        self.joined.set()
        self._fill()
        while True:
            await self._commit_needed.wait()
            self._commit_needed.clear()
            await self._commit_and_confirm(consumer, generation)
            if not self._commit_needed.is_set():
                self._all_committed.set()

    async def _take_over(self, consumer: GroupConsumer, partitions: Collection[int]) -> None:
        commits = await consumer.committed(partitions)
        need_spans = [
            partition
            for partition, commit in commits.items()
            if commit.out_of_order or commit == NO_COMMIT
        ]
        spans = await consumer.spans(need_spans) if need_spans else {}
        for partition, commit in commits.items():
            if commit == NO_COMMIT:
                # Records that expired before the group ever read the topic do not count as lost.
                commit = Commit.of(spans[partition].start, open_offsets=[])
            inherited_below = spans[partition].stop if commit.out_of_order else 0
            self._activate(
                consumer,
                PartitionState.from_commit(partition, commit, inherited_below=inherited_below),
            )

    async def _commit_and_confirm(self, consumer: GroupConsumer, generation: int) -> None:
        commits = {state.partition: state.to_commit() for state in self._uncommitted}
        self._uncommitted = set()
        # Items that are begun while the commit is in flight have to wait for the next one.
        num_covered = len(self._unconfirmed)
        if commits:
            await consumer.commit(generation, commits)
        covered = self._unconfirmed[:num_covered]
        del self._unconfirmed[:num_covered]
        for item in covered:
            if self._is_open(item):
                self._handler.confirm(item)
