"""Reads a resumable call back from its topics, on any gateway."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from tailrace_shared.bus.kafka.client import reader
from tailrace_shared.bus.kafka.client.connection import RETRY_SECONDS, TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.topics import describe
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.records import Partition
from tailrace_shared.errors import ExpiredStreamError, UnavailableError, UnknownStreamError
from tailrace_shared.events import now_ms
from tailrace_shared.v1.events_pb2 import Event, EventBatch, Position, Request


async def lookup(connection: Connection, position: Position) -> Request:
    """Makes only two clients, since all the streams of a dead gateway are resumed at once."""
    if connection.names.kind(position.topic) != "requests":
        raise UnknownStreamError
    async with connection.admin() as admin, connection.consumer(fetch_max_wait_ms=10) as consumer:

        async def held(place: Position) -> range:
            """The offsets from `place` on, or ExpiredStreamError."""
            info = (await describe(admin, [place.topic])).get(place.topic)
            if not info or place.partition >= info.partitions:
                raise ExpiredStreamError
            partition = Partition(place.topic, place.partition)
            span = (await reader.spans_of(consumer, [partition]))[partition]
            if place.offset < span.start or place.topic_id not in (b"", info.id):
                raise ExpiredStreamError
            return range(place.offset, span.stop)

        if await held(position):
            partition = TopicPartition(position.topic, position.partition)
            consumer.assign([partition])
            consumer.seek(partition, position.offset)
            record = await consumer.getone()
            consumer.pause(partition)
            for request in reader.messages(Request, record):
                await held(request.reply)
                return request
    raise UnknownStreamError


async def replay(
    connection: Connection, watch: TopicWatch, request: Request
) -> AsyncGenerator[Sequence[Event], None]:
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
    """An empty batch follows each poll, so that the caller can stop a read that finds nothing."""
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
                        spans = await reader.bounds(connection, [partition])
                        if offsets[partition] >= spans[partition].stop:
                            return
        except OffsetOutOfRangeError:
            raise ExpiredStreamError from None
        except TRANSIENT as error:
            problem = await connection.report(error)
            if now_ms() > request.deadline_ms:
                raise UnavailableError(problem) from error
            await asyncio.sleep(RETRY_SECONDS)
