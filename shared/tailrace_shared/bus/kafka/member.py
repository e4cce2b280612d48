"""Runs a work queue as a member of a consumer group."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.errors import CommitFailedError, CoordinatorLoadInProgressError, IllegalStateError

from tailrace_shared.bus.kafka import lenient
from tailrace_shared.bus.kafka.connection import RETRY_SECONDS, TRANSIENT, Connection
from tailrace_shared.bus.kafka.ledger import Commit
from tailrace_shared.bus.kafka.reader import POLL_MS
from tailrace_shared.bus.kafka.work_queue import WorkQueue

BACKLOG_SECONDS = 2
HEARTBEAT_MS = 500  # a member hears of a rebalance only in the answer to one
FETCH_WAIT_MS = 200  # a partition that is resumed waits for the fetch in flight


async def consume(connection: Connection, topic: str, group: str, queue: WorkQueue) -> None:
    """Feed `queue` until cancelled, then leave the group."""
    session_ms = round(connection.settings.kafka_session_timeout * 1000)

    async def be_a_member() -> None:
        # The assignor keeps its state on its class.
        assignor = type("Assignor", (StickyPartitionAssignor,), {})
        async with connection.consumer(
            group_id=group,
            partition_assignment_strategy=[assignor],
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(HEARTBEAT_MS, session_ms // 4),
            fetch_max_wait_ms=FETCH_WAIT_MS,
            isolation_level="read_committed",
        ) as consumer:
            await Member(connection, consumer, topic, group, queue, assignor).run()

    try:
        await connection.keep_trying(be_a_member)
    except UnicodeDecodeError:
        lenient.install()
        await connection.keep_trying(be_a_member)


class Member(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        connection: Connection,
        consumer: Any,
        topic: str,
        group: str,
        queue: WorkQueue,
        assignor: Any,
    ) -> None:
        self._connection, self._consumer, self._assignor = connection, consumer, assignor
        self._topic, self._group, self._queue = topic, group, queue
        self._tasks: asyncio.TaskGroup | None = None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._consumer.subscribe([self._topic], listener=self)
                self._tasks.create_task(self._measure_backlog())
                while True:
                    fetched = await self._consumer.getmany(timeout_ms=POLL_MS)
                    for partition, records in fetched.items():
                        self._queue.feed(partition.partition, records)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._tasks = None
            self._queue.leave()

    async def _measure_backlog(self) -> None:
        """A paused partition is not fetched, so its end must be asked for."""
        while True:
            await asyncio.sleep(BACKLOG_SECONDS)
            if own := [self._at(partition) for partition in self._queue.lanes]:
                with contextlib.suppress(*TRANSIENT):
                    starts = await self._consumer.beginning_offsets(own)
                    for each, end in (await self._consumer.end_offsets(own)).items():
                        self._queue.note_end(each.partition, range(starts[each], end))

    def on_partitions_revoked(self, revoked: object) -> None:
        self._queue.revoke()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        if self._tasks:
            # aiokafka never tells the assignor, which could then prefer a zombie's stale claims.
            self._assignor.on_generation_assignment(self._generation)
            partitions = sorted(each.partition for each in assigned)
            self._queue.assign(self, self._generation, partitions, self._tasks)

    async def committed(self, partitions: Collection[int]) -> Mapping[int, Commit]:
        wanted = [self._at(partition) for partition in partitions]

        async def fetch() -> Mapping[int, Commit]:
            async with self._connection.admin() as admin:  # the consumer drops the metadata
                found = await admin.list_consumer_group_offsets(self._group, partitions=wanted)
            if len(found) < len(wanted):  # how the client passes on an error of the whole group
                raise CoordinatorLoadInProgressError
            return {
                each.partition: Commit(max(0, offset), metadata or "")
                for each, (offset, metadata) in found.items()
            }

        return await self._connection.keep_trying(fetch)

    async def commit(self, generation: int, commits: Mapping[int, Commit]) -> None:
        offsets = {self._at(partition): tuple(commit) for partition, commit in commits.items()}

        async def attempt() -> bool:
            # An expelled member has generation -1, whose commits an empty group would accept.
            if self._generation == generation:
                try:
                    await self._consumer.commit(offsets)
                except (CommitFailedError, IllegalStateError):
                    return False
            return self._generation == generation

        # Without success a rebalance follows, and cancels this.
        while not await self._connection.keep_trying(attempt):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    def seek(self, partition: int, offset: int) -> None:
        self._consumer.seek(self._at(partition), offset)

    def pause(self, partition: int, paused: bool) -> None:
        (self._consumer.pause if paused else self._consumer.resume)(self._at(partition))

    @property
    def _generation(self) -> int:
        return int(self._consumer._coordinator.generation)

    def _at(self, partition: int) -> TopicPartition:
        return TopicPartition(self._topic, partition)
