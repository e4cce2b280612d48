"""Writes records, and tells a passing failure from a refusal."""

import asyncio
from typing import Any

import structlog
from aiokafka import errors

from tailrace_shared.bus.kafka.connection import MAX_RECORD_BYTES, Connection, stop
from tailrace_shared.bus.kafka.records import VERSION_HEADER, Headers, Record, RefusedError
from tailrace_shared.bus.kafka.topics import ABSENT, Topics
from tailrace_shared.errors import first_line

log = structlog.get_logger()

REFUSALS = (
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.TopicAuthorizationFailedError,
    errors.CorruptRecordException,  # as for a record with no key on a compacted topic
)
EXCERPT_BYTES = 64 << 10


class Writer:
    """Connects when it is first used. Without idempotence, a record may be stored twice."""

    def __init__(self, connection: Connection, topics: Topics, *, idempotent: bool = False) -> None:
        self._connection, self._topics, self._idempotent = connection, topics, idempotent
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
        if partition is not None and partition not in await producer.partitions_for(topic):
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
        """Return the record's offset, after as many attempts as it takes, or raise RefusedError."""

        async def attempt() -> int:
            try:
                stored = await self.enqueue(topic, partition, value, key, headers)
                return int((await stored).offset)
            except REFUSALS as error:
                raise RefusedError(f"the topic {topic} refused it: {first_line(error)}") from error
            except ABSENT as error:
                # An unreachable broker gives the same error.
                if not await self._topics.describe([topic]):
                    raise RefusedError(f"the topic {topic} does not exist") from error
                raise

        return await self._connection.keep_trying(attempt)

    async def dead_letter(self, record: Record, reason: str) -> None:
        """The record as it was, with headers that say why. If it is too large, its beginning."""
        source = f"{record.topic}:{record.partition}:{record.offset}"
        self._connection.dead_letters += 1
        log.warning("dead letter", source=source, reason=reason)
        topic, value = self._connection.names.dead_letters, record.value or b""
        ours = [VERSION_HEADER, ("reason", reason.encode()), ("source", source.encode())]
        forms: list[tuple[bytes, bytes | None, Headers]]
        forms = [(value[:EXCERPT_BYTES], None, [*ours, ("truncated", b"true")])]
        if len(value) <= MAX_RECORD_BYTES:
            forms.insert(0, (value, record.key, [*record.headers, *ours]))
        for form in forms:
            try:
                await self.append(topic, 0, *form)
            except RefusedError as error:
                log.error("a dead letter was refused", source=source, reason=str(error))
            else:
                return
