"""Reads a resumable call back from its topics, on any gateway."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from tailrace_shared.bus.kafka.client import compat, reader
from tailrace_shared.bus.kafka.client.connection import RETRY_SECONDS, TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.records import Partition
from tailrace_shared.errors import ExpiredStreamError, UnavailableError, UnknownStreamError
from tailrace_shared.events import now_ms
from tailrace_shared.v1.events_pb2 import Event, EventBatch, Position, Request


async def lookup(connection: Connection, position: Position) -> Request:
    """Read the request at `position`, and check that Kafka still has its events.

    It makes only two clients, because all the streams of a dead gateway are resumed at once.
    """
    if connection.names.kind(position.topic) != "requests":
        raise UnknownStreamError
    async with connection.admin() as admin, connection.consumer(fetch_max_wait_ms=10) as consumer:

        async def offsets_from(start: Position) -> range:
            """The stored offsets from `start` on. Raises ExpiredStreamError if it was deleted."""
            topics = await compat.describe_topics(admin, [start.topic])
            info = topics.get(start.topic)
            if not info or start.partition >= info.partitions:
                raise ExpiredStreamError
            partition = Partition(start.topic, start.partition)
            spans = await reader.spans_of(consumer, [partition])
            span = spans[partition]
            if start.offset < span.start or start.topic_id not in (b"", info.id):
                raise ExpiredStreamError
            return range(start.offset, span.stop)

        if await offsets_from(position):
            partition = TopicPartition(position.topic, position.partition)
            consumer.assign([partition])
            consumer.seek(partition, position.offset)
            record = await consumer.getone()
            consumer.pause(partition)
            for request in reader.messages(Request, record):
                await offsets_from(request.reply)
                return request
    raise UnknownStreamError


async def replay(
    connection: Connection, watch: TopicWatch, request: Request
) -> AsyncGenerator[Sequence[Event], None]:
    """`read_events`, but it raises ExpiredStreamError if the reply topic is deleted meanwhile."""
    topic = request.reply.topic
    with watch.observing(topic):
        deletions = watch.deletions[topic]
        async with contextlib.aclosing(read_events(connection, request)) as batches:
            async for events in batches:
                if watch.deletions[topic] != deletions:
                    raise ExpiredStreamError
                yield events


async def read_events(
    connection: Connection, request: Request
) -> AsyncGenerator[Sequence[Event], None]:
    """Yield the events in the request's reply partition, from the request's own offset on.

    An empty batch follows each poll, so that the caller can stop a read that finds nothing.
    """
    partition = Partition(request.reply.topic, request.reply.partition)
    offsets = {partition: request.reply.offset}
    while True:
        try:
            async with reader.reading(connection, offsets, auto_offset_reset="none") as consumer:
                while True:
                    for record in await reader.poll(consumer):
                        offsets[partition] = record.offset + 1
                        for batch in reader.messages(EventBatch, record):
                            yield batch.events
                    yield ()
                    if now_ms() > request.deadline_ms:
                        spans = await reader.fetch_spans(connection, [partition])
                        if offsets[partition] >= spans[partition].stop:
                            return
        except OffsetOutOfRangeError:
            raise ExpiredStreamError from None
        except TRANSIENT as error:
            problem = await connection.report(error)
            if now_ms() > request.deadline_ms:
                raise UnavailableError(problem) from error
            await asyncio.sleep(RETRY_SECONDS)
