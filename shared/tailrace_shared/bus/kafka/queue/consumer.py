"""Runs a work queue as a member of a consumer group."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.protocol.commit import OffsetCommitRequest

from tailrace_shared.bus.kafka.client import compat, metadata
from tailrace_shared.bus.kafka.client.connection import RETRY_SECONDS, TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.reader import POLL_MS, spans_of
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.queue.offsets import Commit
from tailrace_shared.bus.kafka.queue.work_queue import WorkQueue
from tailrace_shared.bus.kafka.records import Partition

LOOK_SECONDS = 1
METADATA_MS = 2000  # the group's leader shares out new partitions once it hears of them
HEARTBEAT_MS = 500  # a member hears of a rebalance only in the answer to one
FETCH_WAIT_MS = 200  # a partition that is resumed waits for the fetch in flight
BROKERS_RETENTION = -1
OUTDATED = (
    errors.IllegalGenerationError,
    errors.RebalanceInProgressError,
    errors.UnknownMemberIdError,
    errors.UnknownTopicOrPartitionError,
)


async def consume(
    connection: Connection, topics: Topics, topic: str, group: str, queue: WorkQueue
) -> None:
    """Feed `queue` until cancelled, then leave the group. A deleted topic is waited for."""
    session_ms = round(connection.settings.kafka_session_timeout * 1000)

    async def be_a_member() -> None:
        if not (found := await topics.describe([topic])):
            await asyncio.sleep(RETRY_SECONDS)
            return
        # The assignor keeps its state on its class.
        assignor = type("Assignor", (StickyPartitionAssignor,), {})
        async with connection.consumer(
            group_id=group,
            partition_assignment_strategy=[assignor],
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(HEARTBEAT_MS, session_ms // 4),
            fetch_max_wait_ms=FETCH_WAIT_MS,
            metadata_max_age_ms=METADATA_MS,
            isolation_level="read_committed",
            auto_offset_reset="none",
        ) as consumer:
            member = QueueConsumer(connection, consumer, topic, group, queue, assignor)
            await member.run(found[topic].id)

    while True:
        try:
            await connection.keep_trying(be_a_member)
        except UnicodeDecodeError:
            compat.install()


class QueueConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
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
        self._deleted = asyncio.Event()

    async def run(self, topic_id: bytes) -> None:
        """Until the topic with this id is gone."""
        self._topic_id = topic_id
        try:
            async with asyncio.TaskGroup() as tasks:
                self._tasks = tasks
                self._consumer.subscribe([self._topic], listener=self)
                work = tasks.create_task(self._fetch()), tasks.create_task(self._look())
                await self._deleted.wait()
                for task in work:
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._tasks = None
            self._queue.leave()

    async def _fetch(self) -> None:
        while True:
            try:
                fetched = await self._consumer.getmany(timeout_ms=POLL_MS)
            except errors.OffsetOutOfRangeError as error:
                [(place, offset)] = error.args[0].items()
                await self._reposition(place.partition, offset)
            else:
                for partition, records in fetched.items():
                    self._queue.feed(partition.partition, records)

    async def _reposition(self, partition: int, offset: int) -> None:
        generation = self._generation
        span = (await self.spans([partition]))[partition]
        is_same = await self._connection.keep_trying(self._is_same_topic)
        if not is_same or generation != self._generation:
            return
        if lost := self._queue.restart_at(partition, span):
            cause = "records were deleted before they were read"
            self._connection.report_loss(self._topic, cause, partition=partition, count=lost)
        elif offset >= span.start:
            cause = "the log ends before the committed offset, so it is read from its start"
            self._connection.report_loss(self._topic, cause, partition=partition)

    async def _look(self) -> None:
        """A paused partition is not fetched, so its end and its deletion must be asked about."""
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            with contextlib.suppress(*TRANSIENT):
                own = [Partition(self._topic, partition) for partition in self._queue.lanes]
                if await self._is_same_topic() and own:
                    async with asyncio.timeout(LOOK_SECONDS):
                        spans = await spans_of(self._consumer, own)
                    for each, span in spans.items():
                        self._queue.note_end(each.partition, span)

    async def _is_same_topic(self) -> bool:
        """Asks the broker that takes the commits. If the topic is gone, this membership ends."""
        found = await metadata.describe(self._consumer._coordinator._send_req, [self._topic])
        if self._topic in found and found[self._topic].id == self._topic_id:
            return True
        if self._tasks:
            self._tasks = None
            self._queue.forget_topic()
            self._deleted.set()
        return False

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        if not self._tasks:
            return
        self._queue.revoke()
        if revoked:  # a deletion shows first as a rebalance, which would drop the open work
            with contextlib.suppress(*TRANSIENT):
                await asyncio.wait_for(self._is_same_topic(), LOOK_SECONDS)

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
                raise errors.CoordinatorLoadInProgressError
            return {
                each.partition: Commit(max(0, offset), note or "")
                for each, (offset, note) in found.items()
            }

        return await self._connection.keep_trying(fetch)

    async def commit(self, generation: int, commits: Mapping[int, Commit]) -> None:
        """Not the consumer's own commit, which retries into a later generation or topic."""
        coordinator = self._consumer._coordinator
        offsets = [(self._topic, [(partition, *commit) for partition, commit in commits.items()])]

        async def attempt() -> bool:
            # Kafka would apply these offsets to a new topic of the same name, and so skip records.
            if not await self._is_same_topic():
                return False
            request = OffsetCommitRequest(
                self._group, generation, coordinator.member_id, BROKERS_RETENTION, offsets
            )
            [(_, outcomes)] = (await coordinator._send_req(request)).topics
            failure = errors.for_code(max((code for _, code in outcomes), key=abs))
            if failure not in (errors.NoError, *OUTDATED):
                raise failure
            return failure is errors.NoError

        # Without success a rebalance follows, and cancels this.
        while not await self._connection.keep_trying(attempt):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    async def spans(self, partitions: Collection[int]) -> Mapping[int, range]:
        wanted = [Partition(self._topic, partition) for partition in partitions]
        found = await self._connection.keep_trying(lambda: spans_of(self._consumer, wanted))
        return {each.partition: span for each, span in found.items()}

    def seek(self, partition: int, offset: int) -> None:
        self._consumer.seek(self._at(partition), offset)

    def pause(self, partition: int, paused: bool) -> None:
        (self._consumer.pause if paused else self._consumer.resume)(self._at(partition))

    @property
    def _generation(self) -> int:
        return int(self._consumer._coordinator.generation)

    def _at(self, partition: int) -> TopicPartition:
        return TopicPartition(self._topic, partition)
