"""Connects a work queue to a real consumer group."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition, errors

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import RETRY_SECONDS, TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.reader import POLL_MS, spans_of
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.queue.offsets import Commit
from tailrace_shared.bus.kafka.queue.transactions import Transactions
from tailrace_shared.bus.kafka.queue.work_queue import WorkQueue
from tailrace_shared.bus.kafka.records import Partition

CHECK_INTERVAL_SECONDS = 1
CHECK_TIMEOUT_SECONDS = 1
METADATA_MAX_AGE_MS = 2000  # the group's leader assigns new partitions only once it sees them
HEARTBEAT_MS = 500  # a consumer learns of a rebalance only from the answer to a heartbeat
FETCH_WAIT_MS = 200  # a partition that is unpaused has to wait for the fetch in flight
# A commit fails with one of these when its generation or its topic is gone.
OUTDATED_COMMIT = (
    errors.IllegalGenerationError,
    errors.RebalanceInProgressError,
    errors.UnknownMemberIdError,
    errors.UnknownTopicOrPartitionError,
)


async def consume(
    connection: Connection,
    topics: Topics,
    topic: str,
    group: str,
    queue: WorkQueue,
    transactions: Transactions | None = None,
) -> None:
    """Feed `queue` from the topic until cancelled, then leave the group.

    If the topic is missing or gets deleted, this waits until it exists again. With `transactions`,
    every commit is made in a transaction, and the queue's confirmations prove nothing.
    """
    session_ms = round(connection.settings.kafka_session_timeout * 1000)

    async def consume_until_deleted() -> None:
        found = await topics.describe([topic])
        if not found:
            await asyncio.sleep(RETRY_SECONDS)
            return
        assignor = compat.new_sticky_assignor()
        async with connection.consumer(
            group_id=group,
            partition_assignment_strategy=[assignor],
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=min(HEARTBEAT_MS, session_ms // 4),
            fetch_max_wait_ms=FETCH_WAIT_MS,
            metadata_max_age_ms=METADATA_MAX_AGE_MS,
            isolation_level="read_committed",
            auto_offset_reset="none",
        ) as consumer:
            await QueueConsumer(
                connection,
                consumer,
                queue,
                topic=topic,
                topic_id=found[topic].id,
                group=group,
                assignor=assignor,
                transactions=transactions,
            ).run()

    while True:
        try:
            await connection.keep_trying(consume_until_deleted)
        except UnicodeDecodeError:
            compat.tolerate_invalid_header_names()


class QueueConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """Passes aiokafka's records and rebalances to the queue, and is the queue's `GroupConsumer`."""

    def __init__(
        self,
        connection: Connection,
        consumer: Any,
        queue: WorkQueue,
        *,
        topic: str,
        topic_id: bytes,
        group: str,
        assignor: Any,
        transactions: Transactions | None = None,
    ) -> None:
        self._connection = connection
        self._consumer = consumer
        self._queue = queue
        self._topic = topic
        self._topic_id = topic_id
        self._group = group
        self._assignor = assignor
        self._transactions = transactions
        self._tasks: asyncio.TaskGroup | None = None  # None once rebalances are to be ignored
        self._topic_deleted = asyncio.Event()

    async def run(self) -> None:
        """Consume until the topic is deleted."""
        try:
            async with asyncio.TaskGroup() as tasks:
                self._tasks = tasks
                self._consumer.subscribe([self._topic], listener=self)
                fetching = tasks.create_task(self._fetch_forever())
                checking = tasks.create_task(self._check_topic_forever())
                await self._topic_deleted.wait()
                fetching.cancel()
                checking.cancel()
                if self._transactions:
                    await self._transactions.forget_topic()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._tasks = None
            self._queue.leave()
            if self._transactions:
                self._transactions.keep_only(())

    async def _fetch_forever(self) -> None:
        while True:
            try:
                fetched = await self._consumer.getmany(timeout_ms=POLL_MS)
            except errors.OffsetOutOfRangeError as error:
                [(out_of_range, offset)] = error.args[0].items()
                await self._recover_position(out_of_range.partition, offset)
            else:
                for source, records in fetched.items():
                    self._queue.feed(source.partition, records)

    async def _recover_position(self, partition: int, bad_offset: int) -> None:
        generation = compat.group_generation(self._consumer)
        spans = await self.spans([partition])
        is_same_topic = await self._connection.keep_trying(self.verify_topic)
        if not is_same_topic or generation != compat.group_generation(self._consumer):
            return
        num_lost = self._queue.restart_at(partition, spans[partition])
        if num_lost:
            cause = "records were deleted before they were read"
            self._connection.report_loss(self._topic, cause, partition=partition, count=num_lost)
        elif bad_offset >= spans[partition].start:
            cause = "the log ends before the committed offset, so it is read from its start"
            self._connection.report_loss(self._topic, cause, partition=partition)

    async def _check_topic_forever(self) -> None:
        """Ask for the partitions' ends and the topic's id, which no fetch shows while paused."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            with contextlib.suppress(*TRANSIENT):  # the service's heartbeats report an outage
                owned = [Partition(self._topic, partition) for partition in self._queue.partitions]
                if await self.verify_topic() and owned:
                    async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
                        await self._note_spans(owned)

    async def _note_spans(self, owned: Collection[Partition]) -> None:
        spans = await spans_of(self._consumer, owned)
        for each, span in spans.items():
            # The position is past the markers of transactions, which have offsets but never arrive.
            position = await self._consumer.position(TopicPartition(*each))
            self._queue.note_span(each.partition, range(max(position, span.start), span.stop))

    async def verify_topic(self) -> bool:
        """Whether the topic still has the same id. If it has not, this also ends `run`."""
        info = await compat.describe_topic_at_coordinator(self._consumer, self._topic)
        if info and info.id == self._topic_id:
            return True
        if self._tasks:
            self._tasks = None
            self._queue.forget_topic()
            self._topic_deleted.set()
        return False

    # aiokafka calls these two at the start and at the end of a rebalance.

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        if not self._tasks:
            return
        self._queue.revoke()
        if revoked:
            # A deletion first shows as a rebalance. Its items must be orphaned, not abandoned.
            with contextlib.suppress(*TRANSIENT):
                await asyncio.wait_for(self.verify_topic(), CHECK_TIMEOUT_SECONDS)

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        if not self._tasks:
            return
        generation = compat.group_generation(self._consumer)
        compat.tell_assignor_the_generation(self._assignor, generation)
        partitions = sorted(each.partition for each in assigned)
        self._queue.assign(self, generation, partitions, self._tasks)
        if self._transactions:
            self._transactions.keep_only(self._queue.partitions)

    # The queue calls the rest, which `GroupConsumer` describes.

    async def committed(self, partitions: Collection[int]) -> Mapping[int, Commit]:
        if self._transactions and self._tasks:
            return await self._transactions.take_over(partitions, self, self._tasks)
        return await self.read_commits(partitions)

    async def read_commits(self, partitions: Collection[int]) -> Mapping[int, Commit]:
        wanted = [TopicPartition(self._topic, partition) for partition in partitions]

        async def attempt() -> Mapping[int, Commit]:
            # The consumer's own `committed` drops the metadata.
            async with self._connection.admin() as admin:
                found = await admin.list_consumer_group_offsets(self._group, partitions=wanted)
            if len(found) < len(wanted):  # this is how aiokafka shows an error of the whole group
                raise errors.CoordinatorLoadInProgressError
            return {
                each.partition: Commit(max(0, offset), metadata or "")
                for each, (offset, metadata) in found.items()
            }

        return await self._connection.keep_trying(attempt)

    async def commit(self, generation: int, commits: Mapping[int, Commit]) -> None:
        if self._transactions:
            await self._transactions.commit(commits)
            return

        async def attempt() -> bool:
            # Kafka would apply these offsets to a new topic of the same name, and so skip records.
            if not await self.verify_topic():
                return False
            try:
                await compat.commit_in_generation(
                    self._consumer,
                    group=self._group,
                    generation=generation,
                    topic=self._topic,
                    commits=commits,
                )
            except OUTDATED_COMMIT:
                return False
            return True

        # An outdated commit never succeeds. The rebalance that follows it cancels this loop.
        while not await self._connection.keep_trying(attempt):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)

    async def spans(self, partitions: Collection[int]) -> Mapping[int, range]:
        wanted = [Partition(self._topic, partition) for partition in partitions]
        found = await self._connection.keep_trying(lambda: spans_of(self._consumer, wanted))
        return {each.partition: span for each, span in found.items()}

    def seek(self, partition: int, offset: int) -> None:
        self._consumer.seek(TopicPartition(self._topic, partition), offset)

    def set_paused(self, partition: int, *, paused: bool) -> None:
        if paused:
            self._consumer.pause(TopicPartition(self._topic, partition))
        else:
            self._consumer.resume(TopicPartition(self._topic, partition))
