"""Turns each record of a topic into at most one output, at least once or exactly once."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Hashable

from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.queue.consumer import consume
from tailrace_shared.bus.kafka.queue.transactions import Transactions
from tailrace_shared.bus.kafka.queue.work_queue import WorkItem, WorkQueue
from tailrace_shared.bus.kafka.records import Output, Record

FLUSH_SECONDS = 2
WAITING_OUTPUTS_PER_OPEN_ITEM = 8  # enough that no record waits for the next transaction


class TopicWorker:
    """Runs `work` on each record in a task of its own. It is a work queue's `Handler`.

    The outputs of records in one *lane* are stored in the records' order. `lane_of` must give the
    records of two partitions different lanes, and None to a record whose order does not matter.
    """

    def __init__(
        self,
        connection: Connection,
        topics: Topics,
        writer: Writer,
        work: Callable[[WorkItem], Awaitable[Output | None]],
        *,
        topic: str,
        group: str,
        max_open: int,
        exactly_once: bool,
        lane_of: Callable[[Record], Hashable] = lambda record: None,
    ) -> None:
        self._connection = connection
        self._topics = topics
        self._writer = writer
        self._work = work
        self._topic = topic
        self._group = group
        self._max_waiting_outputs = max_open * WAITING_OUTPUTS_PER_OPEN_ITEM
        self._lane_of = lane_of
        self._queue = WorkQueue(self, max_open)
        self._transactions = None
        if exactly_once:
            self._transactions = Transactions(connection, topics, writer, topic=topic, group=group)
        self._running: dict[WorkItem, asyncio.Task[None]] = {}
        self._orphans: set[WorkItem] = set()
        self._last_in_lane: dict[Hashable, asyncio.Task[None]] = {}

    @property
    def backlog(self) -> int:
        """How many records of this worker's partitions are not begun."""
        return self._queue.backlog

    @property
    def num_open(self) -> int:
        return len(self._running)

    async def run(self) -> None:
        """Run until cancelled. Open records then go to another worker, which starts them again."""
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(
                consume(
                    self._connection,
                    self._topics,
                    self._topic,
                    self._group,
                    self._queue,
                    self._transactions,
                )
            )
            try:
                await asyncio.Future()
            finally:
                await self._stop()

    # The queue calls the next four methods.

    def begin(self, item: WorkItem) -> None:
        lane = self._lane_of(item.record)
        task = self._tasks.create_task(self._handle(item, after=self._last_in_lane.get(lane)))
        self._running[item] = task
        if lane is not None:
            self._last_in_lane[lane] = task
            task.add_done_callback(lambda _: self._leave_lane(lane, task))

    def confirm(self, item: WorkItem) -> None:
        """A record that is redelivered starts again, so nothing waits for this."""

    def abandon(self, item: WorkItem) -> None:
        self._running.pop(item).cancel()

    def orphan(self, item: WorkItem) -> None:
        """The work runs on, since this process has the only copy of the record."""
        self._orphans.add(item)

    async def _handle(self, item: WorkItem, *, after: asyncio.Task[None] | None) -> None:
        output = await self._work(item)
        if after:
            await asyncio.wait([after])
        if output:
            await self._deliver(item, output)
        self._running.pop(item, None)
        self._orphans.discard(item)
        item.close()

    async def _deliver(self, item: WorkItem, output: Output) -> None:
        if self._transactions:
            await self._transactions.wait_for_room(self._max_waiting_outputs)
        if not self._transactions or item in self._orphans:
            await self._writer.store(output)
        elif item in self._running:
            self._transactions.stage(item.record.partition, output)

    def _leave_lane(self, lane: Hashable, task: asyncio.Task[None]) -> None:
        if self._last_in_lane.get(lane) is task:
            del self._last_in_lane[lane]

    async def _stop(self) -> None:
        self._queue.stop_taking()
        for task in self._running.values():
            task.cancel()
        if self._queue.partitions:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    await self._queue.flush()
