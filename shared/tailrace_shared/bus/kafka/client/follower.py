"""Reads partitions without end, through outages and through the deletion of their topics."""

import asyncio
from collections import Counter
from collections.abc import Callable

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from tailrace_shared.bus.kafka.client import reader
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.records import Partition, Record


class Follower:
    """Passes each record to `accept`, starting at `offsets`. A recreated topic is read from 0."""

    def __init__(
        self,
        connection: Connection,
        watch: TopicWatch,
        offsets: dict[Partition, int],
        accept: Callable[[Record], None],
    ) -> None:
        self.offsets = offsets  # the next offset to read in each partition
        self.gaps = Counter[str]()  # for each topic, how often records may have been missed
        self._connection = connection
        self._watch = watch
        self._accept = accept
        self._deletions = {topic: watch.deletions[topic] for topic, _ in offsets}

    def exists(self, partition: Partition) -> bool:
        info = self._watch.present.get(partition.topic)
        return info is not None and partition.partition < info.partitions

    async def run(self) -> None:
        while True:
            await self._read_until_a_change()
            for topic in self._newly_deleted_topics():
                self._deletions[topic] = self._watch.deletions[topic]
                self.gaps[topic] += 1
                for partition in self.offsets:
                    if partition.topic == topic:
                        self.offsets[partition] = 0

    def _existing_partitions(self) -> list[Partition]:
        return list(filter(self.exists, self.offsets))

    def _newly_deleted_topics(self) -> list[str]:
        deletions = self._watch.deletions
        return [topic for topic, count in self._deletions.items() if deletions[topic] != count]

    async def _read_until_a_change(self) -> None:
        existing = self._existing_partitions()

        def has_changed() -> bool:
            return bool(self._newly_deleted_topics()) or self._existing_partitions() != existing

        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(self._connection.keep_trying(lambda: self._read(existing)))
            await self._watch.until(has_changed)
            reading.cancel()

    async def _read(self, partitions: list[Partition]) -> None:
        if not partitions:
            return
        starts = {partition: self.offsets[partition] for partition in partitions}
        async with reader.reading(self._connection, starts, auto_offset_reset="none") as consumer:
            while True:
                try:
                    records = await reader.poll(consumer)
                except OffsetOutOfRangeError as error:
                    [out_of_range] = error.args[0]
                    partition = Partition(*out_of_range)
                    spans = await reader.spans_of(consumer, [partition])
                    self._skip_to(partition, spans[partition].start)
                    consumer.seek(TopicPartition(*partition), self.offsets[partition])
                    continue
                for record in records:
                    self.offsets[Partition(record.topic, record.partition)] = record.offset + 1
                    self._accept(record)

    def _skip_to(self, partition: Partition, start: int) -> None:
        lost = start - self.offsets[partition]
        if lost > 0:
            cause = "records were deleted before they were read"
            self._connection.report_loss(
                partition.topic, cause, partition=partition.partition, count=lost
            )
        self.offsets[partition] = start
        self.gaps[partition.topic] += 1
