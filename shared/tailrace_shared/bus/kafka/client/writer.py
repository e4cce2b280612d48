"""Writes records, and tells a passing failure from a refusal."""

import asyncio
import itertools
from typing import Any

import structlog
from aiokafka import errors

from tailrace_shared.bus.kafka.client.connection import Connection, stop
from tailrace_shared.bus.kafka.client.topics import ABSENT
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
    errors.CorruptRecordException,  # as for a record with no key on a compacted topic
)
EXCERPT_BYTES = 32 << 10
REFUSAL_SECONDS = 1

Form = tuple[bytes, bytes | None, Headers]  # a record's value, key and headers


class Writer:
    """Connects when it is first used. Without idempotence, a record may be stored twice."""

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
        producer, self._producer = self._producer, None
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
        """One attempt. The future gives the record's place once every replica in sync has it."""
        producer = self._producer or await self.connect()
        if self._watch.is_missing(topic):  # a send to it would slow those to other topics
            await self._watch.until(lambda: not self._watch.is_missing(topic))
        if partition is not None and partition not in await producer.partitions_for(topic):
            await producer.client.force_metadata_update()  # the topic may have grown
            if partition not in await producer.partitions_for(topic):
                raise RefusedError(f"the topic {topic} has no partition {partition}")
        stored: asyncio.Future[Any] = await producer.send(
            topic, value, key, partition, headers=list(headers)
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
        """Return the record's offset, after as many attempts as it takes, or raise RefusedError.

        One of the service's own topics can refuse it only for its size: the rest can be mended.
        """

        async def attempt() -> int:
            try:
                stored = await self.enqueue(topic, partition, value, key, headers)
                return int((await stored).offset)
            except OVERSIZE as error:
                raise OversizeError(f"it is larger than the topic {topic} allows") from error
            except REFUSALS as error:
                raise RefusedError(f"the topic {topic} refused it: {first_line(error)}") from error
            except ABSENT as error:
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
                await self._wait_out(topic, error)

    async def dead_letter(self, record: Record, reason: str) -> None:
        """The record as it was, with headers that say why. If it is too large, its beginning.

        Returns only once it is stored, since the record is closed after that.
        """
        source = f"{record.topic}:{record.partition}:{record.offset}"
        log.warning("dead letter", source=source, reason=reason)
        topic = self._connection.names.dead_letters
        ours = [VERSION_HEADER, ("reason", reason.encode()), ("source", source.encode())]
        value = record.value or b""
        whole: Form = value, record.key, [*record.headers, *ours]
        excerpt: Form = value[:EXCERPT_BYTES], None, [*ours, ("truncated", b"true")]
        for form in itertools.cycle([whole, excerpt]):
            try:
                await self.append(topic, 0, *form)
            except OversizeError as error:
                if form is excerpt:
                    await self._wait_out(topic, error)
            else:
                self._connection.dead_letters += 1
                return

    async def _wait_out(self, topic: str, error: RefusedError) -> None:
        self._watch.note_refusal(topic, f"a record cannot be stored: {error}")
        await asyncio.sleep(REFUSAL_SECONDS)
