"""Writes records, and tells a failure that may pass from a refusal that will not."""

import asyncio
from typing import Any

import structlog
from aiokafka import errors

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import Connection, stop
from tailrace_shared.bus.kafka.client.topics import NO_SUCH_TOPIC
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.records import (
    VERSION_HEADER,
    Headers,
    OversizeError,
    Record,
    RefusedError,
)
from tailrace_shared.errors import first_line

log = structlog.get_logger()

OVERSIZE = errors.MessageSizeTooLargeError, errors.RecordListTooLargeError
REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.CorruptRecordException,  # for example, a record with no key on a compacted topic
)
EXCERPT_BYTES = 32 << 10
REFUSAL_RETRY_SECONDS = 1


class Writer:
    """A producer that connects on first use. Unless it is idempotent, it may store repeats."""

    def __init__(
        self, connection: Connection, watch: TopicWatch, *, idempotent: bool = False
    ) -> None:
        self._connection = connection
        self._watch = watch
        self._idempotent = idempotent
        self._producer: Any = None
        self._starting = asyncio.Lock()

    async def connect(self) -> Any:
        async with self._starting:
            if not self._producer:
                producer = self._connection.producer(idempotent=self._idempotent)
                try:
                    await producer.start()
                except BaseException:
                    await stop(producer)
                    raise
                self._producer = producer
        return self._producer

    async def aclose(self) -> None:
        producer = self._producer
        self._producer = None
        if producer:
            await stop(producer)

    async def enqueue(
        self,
        topic: str,
        partition: int | None,
        value: bytes,
        key: bytes | None = None,
        headers: Headers = (),
    ) -> "asyncio.Future[Any]":
        """Send a record once. The future gives its position when all in-sync replicas have it."""
        producer = self._producer or await self.connect()
        if self._watch.is_missing(topic):  # sending now would slow the sends to other topics
            await self._watch.until(lambda: not self._watch.is_missing(topic))
        if partition is not None and partition not in await producer.partitions_for(topic):
            await compat.refresh_metadata(producer)  # the topic may have grown
            if partition not in await producer.partitions_for(topic):
                raise RefusedError(f"the topic {topic} has no partition {partition}")
        stored: asyncio.Future[Any] = await producer.send(
            topic, value=value, key=key, partition=partition, headers=list(headers)
        )
        return stored

    async def append(
        self,
        topic: str,
        partition: int | None,
        value: bytes,
        key: bytes | None = None,
        headers: Headers = (),
    ) -> int:
        """Send a record until it is stored, and return its offset, or raise RefusedError.

        For a topic that this service keeps, only OversizeError is raised. After any other refusal
        the service turns unready, and this call waits for an operator to fix the topic.
        """

        async def attempt() -> int:
            try:
                stored = await self.enqueue(topic, partition, value, key, headers)
                position = await stored
                return int(position.offset)
            except OVERSIZE as error:
                raise OversizeError(f"it is larger than the topic {topic} allows") from error
            except REFUSALS as error:
                raise RefusedError(f"the topic {topic} refused it: {first_line(error)}") from error
            except NO_SUCH_TOPIC as error:
                # An unreachable broker gives the same error.
                if not await self._watch.topics.describe([topic]):
                    raise RefusedError(f"the topic {topic} does not exist") from error
                raise

        while True:
            try:
                return await self._connection.keep_trying(attempt)
            except RefusedError as error:
                if isinstance(error, OversizeError) or not self._watch.keeps(topic):
                    raise
                await self._report_refusal_and_wait(topic, error)

    async def dead_letter(self, record: Record, reason: str) -> None:
        """Copy a record to the dead letters, with headers that give the reason and the source.

        If the record is too large, only its beginning is copied. The call returns only once the
        copy is stored, so the caller can then close the original.
        """
        source = f"{record.topic}:{record.partition}:{record.offset}"
        log.warning("dead letter", source=source, reason=reason)
        topic = self._connection.names.dead_letters
        added = [VERSION_HEADER, ("reason", reason.encode()), ("source", source.encode())]
        value = record.value or b""

        async def store_whole_or_excerpt() -> None:
            try:
                headers = [*record.headers, *added]
                await self.append(topic, 0, value, key=record.key, headers=headers)
            except OversizeError:
                headers = [*added, ("truncated", b"true")]
                await self.append(topic, 0, value[:EXCERPT_BYTES], headers=headers)

        while True:
            try:
                await store_whole_or_excerpt()
            except OversizeError as error:
                await self._report_refusal_and_wait(topic, error)
            else:
                self._connection.dead_letters += 1
                return

    async def _report_refusal_and_wait(self, topic: str, error: RefusedError) -> None:
        self._watch.note_refusal(topic, f"a record cannot be stored: {error}")
        await asyncio.sleep(REFUSAL_RETRY_SECONDS)
