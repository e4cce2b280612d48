"""Exactly once: a work queue's outputs and its commits are stored together, in transactions.

Each input partition has one transactional id, which works as a lock on the partition's commit:

1. An owner starts a producer with that id. Kafka then settles the last transaction of the id, and
   refuses all that its earlier producers send. This is how zombies are fenced.
2. Only then does the owner read the commit, which thus says exactly which records have outputs.
3. Each transaction holds a new commit, and the outputs of the records that it adds to those done.
4. After any failure the owner takes steps 1 and 2 again. The commit that it finds tells it whether
   its transaction was stored, was not, or was overtaken by another owner's.

None of this relies on the consumer group, which only spreads the partitions.
"""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from aiokafka import TopicPartition, errors

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import (
    RETRY_SECONDS,
    TRANSIENT,
    Connection,
    TopicError,
)
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.client.writer import REFUSALS, Writer, explain_refusal
from tailrace_shared.bus.kafka.queue.offsets import NO_COMMIT, Commit
from tailrace_shared.bus.kafka.records import Output, Partition, RefusedError

# A queue makes about this many transactions a second in all, since each costs five requests.
TRANSACTIONS_PER_SECOND = 10
MAX_PAUSE_SECONDS = 0.5  # between two of one partition
STEP_SECONDS = 15  # A transactional producer retries for ever, even if a topic is gone.
# In this time a zombie hears from its group, and so does not fence the true owner in turn.
FENCED_PAUSE_SECONDS = 2
# aiokafka raises the last two when a failure in the background has ended the transaction.
FAILURES = (*TRANSIENT, errors.IllegalOperation, AssertionError)


class Source(Protocol):
    """The consumer of the input topic."""

    async def read_commits(self, partitions: Collection[int]) -> Mapping[int, Commit]: ...

    async def verify_topic(self) -> bool: ...


class PartitionTransactions:
    """Makes one input partition's transactions, one after another."""

    def __init__(
        self,
        connection: Connection,
        topics: Topics,
        writer: Writer,
        source: Source,
        *,
        group: str,
        partition: Partition,
    ) -> None:
        self.staged: list[Output] = []  # of the items that were closed after the last `submit`
        self.submitted: list[Output] = []
        self.stored = NO_COMMIT
        self.is_idle = asyncio.Event()  # set while `stored` is read and is all that was submitted
        self._connection = connection
        self._topics = topics
        self._writer = writer
        self._source = source
        self._group = group
        self._partition = partition
        self._wanted = NO_COMMIT
        self._has_work = asyncio.Event()
        self._producer: Any = None

    def submit(self, commit: Commit) -> None:
        """`commit` must count as done the records of all staged outputs."""
        self.submitted += self.staged
        self.staged = []
        self._wanted = commit
        self.is_idle.clear()
        self._has_work.set()

    async def run(self) -> None:
        """Raises TopicError if another owner has moved the commit on."""
        try:
            self.stored = await self._fence_and_read_commit()
            while True:
                if not self._has_work.is_set():
                    self.is_idle.set()
                await self._has_work.wait()
                self._has_work.clear()
                if self._wanted != self.stored or self.submitted:
                    await self._store_submitted()
        finally:
            await self._close_producer()

    async def _store_submitted(self) -> None:
        commit = self._wanted
        count = len(self.submitted)
        outputs: list[Output | None] = list(self.submitted)
        is_retry = False
        await self._halt_if_topic_is_deleted()
        while not await self._attempt(outputs, commit, is_retry=is_retry):
            is_retry = True
            found = await self._fence_and_read_commit()
            await self._halt_if_topic_is_deleted()
            if found == self.stored:
                await self._replace_if_topic_is_missing(outputs)
            elif found == commit:
                break
            else:
                topic, index = self._partition
                raise TopicError(f"another gateway has taken partition {index} of {topic}")
        self.stored = commit
        del self.submitted[:count]
        for output in filter(None, outputs):
            output.on_stored()

    async def _halt_if_topic_is_deleted(self) -> None:
        """Kafka would apply a commit to a new topic of the same name, and so skip records."""
        if not await self._connection.keep_trying(self._source.verify_topic):
            await asyncio.Future()  # `Transactions.forget_topic` cancels this.

    async def _attempt(
        self, outputs: list[Output | None], commit: Commit, *, is_retry: bool
    ) -> bool:
        """Make one transaction. If this returns False, it may have been stored or not."""
        producer = self._producer
        offsets = {TopicPartition(*self._partition): tuple(commit)}
        try:
            await producer.begin_transaction()
            if is_retry:
                await self._send_one_by_one(outputs)
            async with loop_timeout(STEP_SECONDS):
                if not is_retry:
                    await self._send_together(outputs)
                await producer.send_offsets_to_transaction(offsets, self._group)
                await producer.commit_transaction()
        except RefusedError:
            return False
        except REFUSALS as error:
            if is_retry:
                await self._connection.report(error)
                await asyncio.sleep(RETRY_SECONDS)
            return False
        except FAILURES as error:
            await self._connection.report(error)
            is_fenced = isinstance(error, errors.ProducerFenced)
            await asyncio.sleep(FENCED_PAUSE_SECONDS if is_fenced else RETRY_SECONDS)
            return False
        return True

    async def _send_together(self, outputs: list[Output | None]) -> None:
        """aiokafka would commit a transaction some of whose records failed, so wait for each."""
        sent = [await self._send(output) for output in filter(None, outputs)]
        for acknowledged in sent:
            await acknowledged

    async def _send_one_by_one(self, outputs: list[Output | None]) -> None:
        """Kafka refuses whole batches, so only this shows which output must be replaced."""
        for index, output in enumerate(outputs):
            if output is None:
                continue
            try:
                async with loop_timeout(STEP_SECONDS):
                    await (await self._send(output))
            except REFUSALS as error:
                refusal = explain_refusal(output.topic, error)
                outputs[index] = await self._writer.after_refusal(output, refusal)
                raise refusal from error

    async def _send(self, output: Output) -> "asyncio.Future[Any]":
        acknowledged: asyncio.Future[Any] = await self._producer.send(
            output.topic,
            value=output.value,
            key=output.key,
            partition=output.partition,
            headers=list(output.headers),
        )
        # Only the first failure is awaited, and asyncio would log each of the others.
        acknowledged.add_done_callback(lambda done: done.cancelled() or done.exception())
        return acknowledged

    async def _replace_if_topic_is_missing(self, outputs: list[Output | None]) -> None:
        names = {output.topic for output in outputs if output}
        existing = await self._connection.keep_trying(lambda: self._topics.describe(names))
        for index, output in enumerate(outputs):
            if output and output.topic not in existing:
                refusal = RefusedError(f"the topic {output.topic} does not exist")
                outputs[index] = await self._writer.after_refusal(output, refusal)
                if outputs[index] is output:
                    return  # It has paused, and the topic may be back by now.

    async def _fence_and_read_commit(self) -> Commit:
        index = self._partition.partition

        async def start_producer() -> None:
            await self._close_producer()
            self._producer = self._connection.producer(
                idempotent=True, transactional_id=f"{self._group}.{index}"
            )
            async with loop_timeout(STEP_SECONDS):
                await self._producer.start()

        await self._connection.keep_trying(start_producer)
        commits = await self._source.read_commits([index])
        return commits[index]

    async def _close_producer(self) -> None:
        producer = self._producer
        self._producer = None
        if producer:
            await asyncio.shield(compat.abandon(producer))


class Transactions:
    """The transactions of all partitions that one work queue owns."""

    def __init__(
        self, connection: Connection, topics: Topics, writer: Writer, *, topic: str, group: str
    ) -> None:
        self._connection = connection
        self._topics = topics
        self._writer = writer
        self._topic = topic
        self._group = group
        self._owned: dict[int, PartitionTransactions] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._progress = asyncio.Event()

    # The queue's handler calls these two.

    async def wait_for_room(self, limit: int) -> None:
        """Outputs wait in memory for their transaction, so their number must be bounded."""
        while sum(len(each.staged) + len(each.submitted) for each in self._owned.values()) >= limit:
            await self._progress.wait()

    def stage(self, partition: int, output: Output) -> None:
        """Close the output's item at once, so that both get into the same transaction."""
        self._owned[partition].staged.append(output)

    # The queue's consumer calls the rest.

    async def take_over(
        self, partitions: Collection[int], source: Source, tasks: asyncio.TaskGroup
    ) -> Mapping[int, Commit]:
        gained = {
            index: PartitionTransactions(
                self._connection,
                self._topics,
                self._writer,
                source,
                group=self._group,
                partition=Partition(self._topic, index),
            )
            for index in partitions
        }
        for index, each in gained.items():
            self._owned[index] = each
            self._tasks[index] = tasks.create_task(each.run())
        for each in gained.values():
            await each.is_idle.wait()
        return {index: each.stored for index, each in gained.items()}

    async def commit(self, commits: Mapping[int, Commit]) -> None:
        """If the caller is cancelled, the transactions still go on."""
        loop = asyncio.get_running_loop()
        next_round = loop.time() + min(len(commits) / TRANSACTIONS_PER_SECOND, MAX_PAUSE_SECONDS)
        submitted = [self._owned[index] for index in commits]
        for each, commit in zip(submitted, commits.values(), strict=True):
            each.submit(commit)
        for each in submitted:
            await each.is_idle.wait()
        self._note_progress()
        await asyncio.sleep(next_round - loop.time())

    def keep_only(self, partitions: Collection[int]) -> None:
        """The others' outputs are dropped, since their next owner makes them again."""
        for index in self._owned.keys() - set(partitions):
            del self._owned[index]
            self._tasks.pop(index).cancel()
        self._note_progress()

    async def forget_topic(self) -> None:
        """The input topic was deleted, so nobody else can make the outputs that wait."""
        waiting = [
            output for each in self._owned.values() for output in each.submitted + each.staged
        ]
        self.keep_only(())
        for output in waiting:
            await self._writer.store(output)

    def _note_progress(self) -> None:
        self._progress.set()
        self._progress.clear()
