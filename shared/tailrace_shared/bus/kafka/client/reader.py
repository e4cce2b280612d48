"""Reads partitions without a consumer group. A span is a range of offsets in one partition."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any

import structlog
from aiokafka import TopicPartition

from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.records import MalformedError, Partition, Record, Versioned, parse

log = structlog.get_logger()

POLL_MS = 500
TAIL_MARGIN = 100


@contextlib.asynccontextmanager
async def reading(
    connection: Connection, offsets: Mapping[Partition, int], **options: Any
) -> AsyncIterator[Any]:
    """A new consumer of these partitions, which starts at these offsets."""
    async with connection.consumer(**options) as consumer:
        consumer.assign([TopicPartition(*partition) for partition in offsets])
        for partition, offset in offsets.items():
            consumer.seek(TopicPartition(*partition), offset)
        yield consumer


async def poll(consumer: Any) -> list[Record]:
    """Take every fetched record, since one left unread would stall all fetches from its broker."""
    fetched = await consumer.getmany(timeout_ms=POLL_MS)
    return [record for records in fetched.values() for record in records]


async def spans_of(consumer: Any, partitions: Iterable[Partition]) -> dict[Partition, range]:
    """The offsets that each partition holds."""
    wanted = [TopicPartition(*partition) for partition in partitions]
    starts = await consumer.beginning_offsets(wanted)
    ends = await consumer.end_offsets(wanted)
    return {Partition(*each): range(starts[each], ends[each]) for each in wanted}


async def fetch_spans(
    connection: Connection, partitions: Iterable[Partition], **options: Any
) -> dict[Partition, range]:
    """`spans_of` with a new consumer, so that it does not wait behind a long poll."""
    async with connection.consumer(**options) as consumer:
        return await spans_of(consumer, partitions)


async def read_spans(
    connection: Connection, spans: Mapping[Partition, range], accept: Callable[[Record], None]
) -> None:
    """Pass the spans' records to `accept`. Records that have expired are skipped."""
    unfinished = {partition: span for partition, span in spans.items() if span}
    if not unfinished:
        return
    starts = {partition: span.start for partition, span in unfinished.items()}
    async with reading(connection, starts, fetch_max_wait_ms=10) as consumer:
        while unfinished:
            for record in await poll(consumer):
                partition = Partition(record.topic, record.partition)
                if partition in unfinished:
                    accept(record)
                    if record.offset >= unfinished[partition].stop - 1:
                        del unfinished[partition]


async def last_records(
    connection: Connection, partitions: Iterable[Partition], count: int
) -> list[Record]:
    """The newest `count` committed records of these partitions, oldest first."""
    records: list[Record] = []
    options = {"isolation_level": "read_committed", "fetch_max_wait_ms": 10}
    spans = await fetch_spans(connection, partitions, **options)
    # The markers of transactions, and aborted records, have offsets too.
    tails = {each: span[-count - TAIL_MARGIN :] for each, span in spans.items() if span}
    if not tails:
        return []
    starts = {each: tail.start for each, tail in tails.items()}
    async with reading(connection, starts, **options) as consumer:
        for each, tail in tails.items():
            while await consumer.position(TopicPartition(*each)) < tail.stop:
                records += await poll(consumer)
    return sorted(records, key=lambda record: (record.timestamp, record.offset))[-count:]


def messages(kind: type[Versioned], record: Record) -> Iterator[Versioned]:
    """Yield the record's one message. If it is malformed, log a warning and yield nothing."""
    try:
        yield parse(kind, record.value)
    except MalformedError as error:
        log.warning("skipped a record", topic=record.topic, offset=record.offset, reason=str(error))
