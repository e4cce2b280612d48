"""Reads partitions without a consumer group."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

import structlog
from aiokafka import TopicPartition

from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.records import MalformedError, Partition, Record, Versioned, parse

log = structlog.get_logger()

POLL_MS = 500


@contextlib.asynccontextmanager
async def reading(
    connection: Connection, offsets: Mapping[Partition, int], **options: Any
) -> AsyncIterator[Any]:
    async with connection.consumer(**options) as consumer:
        consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            consumer.seek(TopicPartition(*partition), offset)
        yield consumer


async def poll(consumer: Any) -> list[Record]:
    """Everything that was fetched: a buffer left unread would stall its broker's other fetches."""
    fetched = await consumer.getmany(timeout_ms=POLL_MS)
    return [record for records in fetched.values() for record in records]


async def spans_of(consumer: Any, partitions: Iterable[Partition]) -> dict[Partition, range]:
    """The offsets that each partition holds."""
    wanted = [TopicPartition(*partition) for partition in partitions]
    starts = await consumer.beginning_offsets(wanted)
    ends = await consumer.end_offsets(wanted)
    return {Partition(*each): range(starts[each], ends[each]) for each in wanted}


async def bounds(connection: Connection, partitions: Iterable[Partition]) -> dict[Partition, range]:
    async with connection.consumer() as consumer:
        return await spans_of(consumer, partitions)


async def read_spans(
    connection: Connection, spans: Mapping[Partition, range], accept: Callable[[Record], None]
) -> None:
    """A span whose start has expired is read from the first record that is left."""
    left = {partition: span for partition, span in spans.items() if span}
    if not left:
        return
    starts = {partition: span.start for partition, span in left.items()}
    async with reading(connection, starts, fetch_max_wait_ms=10) as consumer:
        while left:
            for record in await poll(consumer):
                partition = Partition(record.topic, record.partition)
                if span := left.get(partition):
                    accept(record)
                    if record.offset >= span.stop - 1:
                        del left[partition]


def messages(kind: type[Versioned], record: Record) -> Iterator[Versioned]:
    """The record's message, or a warning and nothing."""
    try:
        yield parse(kind, record.value)
    except MalformedError as error:
        log.warning("skipped a record", topic=record.topic, offset=record.offset, reason=str(error))
