"""Writes records, and tells a failure that may pass from a refusal that will not."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

import structlog
from aiokafka import errors

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import Connection, stop
from tailrace_shared.bus.kafka.client.topics import NO_SUCH_TOPIC
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.records import (
    VERSION_HEADER,
    BadRecordError,
    Headers,
    Output,
    OversizeError,
    Record,
    RefusedError,
    source_of,
)
from tailrace_shared.errors import first_line

log = structlog.get_logger()

OVERSIZE = errors.MessageSizeTooLargeError, errors.RecordListTooLargeError
# For example, a record with no key on a compacted topic.
INVALID = errors.CorruptRecordException, compat.InvalidRecordError
REFUSALS = (*OVERSIZE, *INVALID, errors.TopicAuthorizationFailedError)
EXCERPT_BYTES = 32 << 10
MAX_REASON_LENGTH = 2000  # A reason may quote its record, and must fit beside the excerpt.
REFUSAL_RETRY_SECONDS = 1


def explain_refusal(topic: str, error: Exception) -> RefusedError:
    """`error` is one of REFUSALS."""
    if isinstance(error, OVERSIZE):
        return OversizeError(f"it is larger than the topic {topic} allows")
    kind = BadRecordError if isinstance(error, INVALID) else RefusedError
    return kind(f"the topic {topic} refused it: {first_line(error)}")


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
        self._spare: Writer | None = None  # for records that must have a batch to themselves
        self._spare_lock = asyncio.Lock()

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
        if self._spare:
            await self._spare.aclose()

    async def enqueue(
        self,
        topic: str,
        partition: int | None,
        value: bytes | None,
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

    async def send(self, output: Output) -> int:
        """Send a record until it is stored, and return its offset. Any refusal is raised."""
        topic = output.topic

        async def attempt() -> int:
            try:
                stored = await self.enqueue(
                    topic, output.partition, output.value, output.key, output.headers
                )
                position = await stored
                return int(position.offset)
            except REFUSALS as error:
                raise explain_refusal(topic, error) from error
            except NO_SUCH_TOPIC as error:
                # An unreachable broker gives the same error.
                if not await self._watch.topics.describe([topic]):
                    raise RefusedError(f"the topic {topic} does not exist") from error
                raise

        return await self._connection.keep_trying(attempt)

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
        output = Output(topic=topic, partition=partition, value=value, key=key, headers=headers)
        while True:
            try:
                return await self.send(output)
            except RefusedError as error:
                if isinstance(error, OversizeError) or not self._watch.keeps(topic):
                    raise
                await self._report_refusal_and_wait(topic, error)

    async def store(self, output: Output | None) -> None:
        """Return once the output is stored, or what stands in for it."""
        while output:
            try:
                await self._send_alone_if_refused(output)
            except RefusedError as error:
                output = await self.after_refusal(output, error)
            else:
                output.on_stored()
                return

    async def after_refusal(self, output: Output, error: RefusedError) -> Output | None:
        """What to send next. It is the same output, after a pause, if the topic needs fixing."""
        is_records_fault = isinstance(error, BadRecordError) or not self._watch.keeps(output.topic)
        if output.instead and is_records_fault:
            with contextlib.suppress(RefusedError):
                return output.instead(error)
        await self._report_refusal_and_wait(output.topic, error)
        return output

    async def dead_letter(self, record: Record, reason: str) -> None:
        """It returns only once the copy is stored, so the caller can then close the original."""
        await self.store(self.dead_letter_for(record, reason))

    def dead_letter_for(
        self,
        record: Record,
        reason: str,
        *,
        topic: str | None = None,
        cause: str | None = None,
        more_headers: Headers = (),
    ) -> Output:
        """A copy of a record for the dead letters, with headers that give the reason and source.

        If the record is too large, only its beginning is copied. The log shows `cause` in place of
        a reason that may quote the record.
        """
        source = source_of(record)
        reason_header = "reason", reason[:MAX_REASON_LENGTH].encode(errors="replace")
        added = [VERSION_HEADER, reason_header, ("source", source.encode()), *more_headers]
        value = record.value or b""

        def count() -> None:
            log.warning("dead letter", source=source, reason=cause or reason)
            self._connection.dead_letters += 1

        def shorten(error: RefusedError) -> Output:
            if not isinstance(error, OversizeError):
                raise error
            return excerpt

        excerpt = Output(
            topic=topic or self._connection.names.dead_letters,
            partition=0,
            value=value[:EXCERPT_BYTES],
            headers=[*added, ("truncated", b"true")],
            on_stored=count,
        )
        headers = [*record.headers, *added]
        return replace(excerpt, value=value, key=record.key, headers=headers, instead=shorten)

    async def _send_alone_if_refused(self, output: Output) -> None:
        """Kafka refuses a whole batch for one record in it, which may be another one."""
        try:
            await self.send(output)
        except BadRecordError:
            self._spare = self._spare or Writer(self._connection, self._watch)
            async with self._spare_lock:
                await self._spare.send(output)

    async def _report_refusal_and_wait(self, topic: str, error: RefusedError) -> None:
        self._watch.note_refusal(topic, f"a record cannot be stored: {error}")
        await asyncio.sleep(REFUSAL_RETRY_SECONDS)
