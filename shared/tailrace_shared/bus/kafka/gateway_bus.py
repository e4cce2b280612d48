"""A gateway's end of the Kafka bus."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from http import HTTPStatus
from itertools import groupby

from tailrace_shared.bus.interface import Sink
from tailrace_shared.bus.kafka import control, reader, replay
from tailrace_shared.bus.kafka.connection import MAX_RECORD_BYTES, TRANSIENT, Connection
from tailrace_shared.bus.kafka.patience import patience
from tailrace_shared.bus.kafka.records import Partition, Record, RefusedError
from tailrace_shared.bus.kafka.reply_pool import ReplyPool
from tailrace_shared.bus.kafka.routing import STALE_BEATS, Router
from tailrace_shared.bus.kafka.topics import TopicInfo, Topics
from tailrace_shared.bus.kafka.writer import Writer
from tailrace_shared.errors import ExpiredStreamError, RequestError, UnavailableError
from tailrace_shared.events import now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import (
    Cancel,
    Control,
    EngineStatus,
    Event,
    EventBatch,
    Position,
    Request,
)

ANSWER_SECONDS = 5
FLUSH_SECONDS = 1
REASON_LENGTH = 200


class KafkaGatewayBus:
    def __init__(
        self,
        connection: Connection,
        lifetime: LifetimeSettings,
        model_keys: Sequence[str],
        gateway_id: str,
        pool_size: int,
    ) -> None:
        self.topics = topics = Topics(connection, lifetime)
        self._connection, self._lifetime, self._gateway_id = connection, lifetime, gateway_id
        self._specs = topics.for_models(model_keys)
        self._found: dict[str, TopicInfo] = {}
        self._router = Router()
        self.replies = ReplyPool(connection, topics, gateway_id, pool_size, self._on_events)
        self._sinks: dict[bytes, Sink] = {}
        # A request stored twice would run twice.
        self._requests = Writer(connection, topics, idempotent=True)
        self._control = Writer(connection, topics)
        self._cancels = control.CancelSender(connection, self._control)
        self._announcer = control.Announcer(
            connection, topics, self._control, lambda: Control(gateway_id=gateway_id)
        )
        self._echoed: int | None = None  # how many signs had been sent when one last came back

    async def run(self) -> None:
        """Connect, however long that takes, and stay connected until cancelled."""
        connection = self._connection
        try:
            async with asyncio.TaskGroup() as self._tasks:
                spans = await connection.keep_trying(self._connect)
                ends = {partition: span.stop for partition, span in spans.items()}
                self._tasks.create_task(reader.follow(connection, ends, self._on_status))
                self._tasks.create_task(self.replies.run())
                self._tasks.create_task(self._cancels.run())
                try:
                    await self._announcer.run()
                finally:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._cancels.flush(), FLUSH_SECONDS)
        finally:
            await asyncio.gather(self._requests.aclose(), self._control.aclose())

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        self._check_link()
        if engines := self._router.live(model_key):
            return [engine.status for engine in engines]
        others = ", ".join(sorted({engine.status.card.key for engine in self._router.live()}))
        hint = f" (engines serve {others}; the name, config and tokenizer must match)"
        raise UnavailableError(f"no engine is serving {model_key}{hint if others else ''}")

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        self.engines(model_key)
        is_job = requests[0].is_job
        topic = self._connection.names.requests(model_key, jobs=is_job)
        reply = self.replies.lease(shared=is_job)
        for request in requests:
            request.reply.CopyFrom(reply)
            self._sinks[request.id] = sink
        if (size := max(request.ByteSize() for request in requests)) > MAX_RECORD_BYTES:
            raise RequestError(
                f"the request takes {size} bytes in Kafka; the limit is {MAX_RECORD_BYTES}",
                status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        writer = self._requests
        try:
            async with patience(ANSWER_SECONDS):
                stored = await self._enqueue(writer, model_key, topic, requests)
                first, *_ = await asyncio.gather(*stored) if len(stored) > 1 else [await stored[0]]
        except (*TRANSIENT, RefusedError) as error:
            if writer is self._requests:  # one refused batch wedges an idempotent producer
                self._requests = Writer(self._connection, self.topics, idempotent=True)
            self._tasks.create_task(writer.aclose())
            raise UnavailableError(await self._connection.report(error)) from error
        return Position(topic=topic, partition=first.partition, offset=first.offset)

    def cancel(self, request: Request, reason: str) -> None:
        self._cancels.add(
            Cancel(
                request_id=request.id,
                deadline_ms=request.deadline_ms,
                reason=reason[:REASON_LENGTH],
            )
        )

    def release(self, requests: Sequence[Request]) -> None:
        if [request for request in requests if self._sinks.pop(request.id, None)]:
            self._router.release(requests)
            self.replies.release(requests[0].reply.topic)

    async def lookup(self, position: Position) -> Request:
        self._check_link()
        try:
            async with patience(ANSWER_SECONDS):
                request = await replay.lookup(self._connection, self.topics, position)
        except TRANSIENT as error:
            raise UnavailableError(await self._connection.report(error)) from error
        # Kafka deletes whole segments, some time after it may.
        if now_ms() > request.deadline_ms + self._lifetime.resume_window * 1000:
            raise ExpiredStreamError
        return request

    def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        return replay.replay(self._connection, request)

    async def _connect(self) -> dict[Partition, range]:
        self._found = await self.topics.ensure(self._specs)
        await self.topics.warn_of_short_retention(self._specs)
        await self._announcer.announce()  # before it has reply topics, or `prune` might take them
        await self._requests.connect()
        return await reader.bounds(self._connection, [control.statuses(self._connection)])

    async def _enqueue(
        self, writer: Writer, model_key: str, topic: str, requests: Sequence[Request]
    ) -> list[asyncio.Future[Record]]:
        stored, count = [], self._found[topic].partitions
        # The samples of one prompt stay together, to compute it once.
        for _, group in groupby(requests, key=lambda request: request.prompt):
            samples = list(group)
            partition = self._router.partition(model_key, samples, count)
            for request in samples:
                stored.append(await writer.enqueue(topic, partition, request.SerializeToString()))
        return stored

    def _check_link(self) -> None:
        """Hearing its own sign of life shows that this gateway can both write and read."""
        if outage := self._announcer.outage:
            raise UnavailableError(outage)
        is_deaf = self._echoed is None or self._announcer.attempts - self._echoed > STALE_BEATS
        if is_deaf or not self.replies.ready.is_set():
            waiting = f"waiting for Kafka at {self._connection.settings.kafka}"
            raise UnavailableError(self._connection.problem or waiting)

    def _on_status(self, record: Record) -> None:
        for message in reader.messages(Control, record):
            if message.HasField("engine"):
                self._router.update(message.engine)
            elif message.gateway_id == self._gateway_id:
                self._echoed = self._announcer.attempts
                self._router.beats += 1

    def _on_events(self, record: Record) -> None:
        for batch in reader.messages(EventBatch, record):
            for event in batch.events:
                if sink := self._sinks.get(event.request_id):
                    sink(event)
