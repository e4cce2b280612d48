"""A gateway's end of the Kafka bus."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Sequence
from itertools import groupby

from tailrace_shared.bus.interface import Sink
from tailrace_shared.bus.kafka.client import control, reader
from tailrace_shared.bus.kafka.client.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.follower import Follower
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import OVERSIZE, Writer
from tailrace_shared.bus.kafka.gateway import replay
from tailrace_shared.bus.kafka.gateway.calls import OpenCalls
from tailrace_shared.bus.kafka.gateway.reply_pool import ReplyPool
from tailrace_shared.bus.kafka.records import Partition, Record, RefusedError
from tailrace_shared.bus.kafka.routing import STALE_BEATS, Router
from tailrace_shared.errors import ExpiredStreamError, TooLargeError, UnavailableError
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
LARGE_RECORD_BYTES = 256 << 10  # a refusal costs other calls their producer, so these are checked
FRAMING_BYTES = 1 << 10  # that Kafka adds to a record, and an engine to a request that it hands on


class KafkaGatewayBus:
    def __init__(
        self,
        connection: Connection,
        lifetime: LifetimeSettings,
        model_keys: Sequence[str],
        gateway_id: str,
        pool_size: int,
    ) -> None:
        self._topics = Topics(connection, lifetime)
        self.watch = watch = TopicWatch(connection, self._topics)
        self.replies = ReplyPool(connection, watch, gateway_id, pool_size, self._on_events)
        self._connection = connection
        self._lifetime = lifetime
        self._gateway_id = gateway_id
        self._specs = self._topics.for_models(model_keys)
        self._router = Router()
        self._calls = OpenCalls(connection, watch, self.replies)
        # A request stored twice would run twice.
        self._requests = Writer(connection, watch, idempotent=True)
        self._control = Writer(connection, watch)
        self._cancels = control.CancelSender(connection, self._control)
        self._announcer = control.Announcer(
            connection, self._control, lambda: Control(gateway_id=gateway_id)
        )
        self._echoed: int | None = None  # how many signs had been sent when one last came back

    async def run(self) -> None:
        """Connect, however long that takes, and stay connected until cancelled."""
        connection = self._connection
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._tasks.create_task(self.watch.run())
                spans = await connection.keep_trying(self._connect)
                ends = {partition: span.stop for partition, span in spans.items()}
                statuses = Follower(connection, self.watch, ends, self._on_status)
                for part in statuses, self.replies, self._calls, self._cancels:
                    self._tasks.create_task(part.run())
                try:
                    await self._announcer.run()
                finally:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._cancels.flush(), FLUSH_SECONDS)
        finally:
            await asyncio.gather(self._requests.aclose(), self._control.aclose())

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        self._check_link()
        names = self._connection.names
        queues = names.requests(model_key), names.requests(model_key, jobs=True)
        if problem := self.watch.problem([*queues, self.replies.shared_topic]):
            raise UnavailableError(problem)
        if engines := self._router.live(model_key):
            return [engine.status for engine in engines]
        others = ", ".join(sorted({engine.status.card.key for engine in self._router.live()}))
        hint = f" (engines serve {others}; the name, config and tokenizer must match)"
        raise UnavailableError(f"no engine is serving {model_key}{hint if others else ''}")

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        self.engines(model_key)
        topic = self._connection.names.requests(model_key, jobs=requests[0].is_job)
        call = self._calls.add(topic, requests, sink)
        try:
            async with loop_timeout(ANSWER_SECONDS):
                await self._check_size(topic, requests)
                await self._calls.address(call)
        except TRANSIENT as error:
            self.engines(model_key)
            raise UnavailableError(await self._connection.report(error)) from error
        records = await self._send(topic, self._route(model_key, topic, requests))
        for record in records:
            call.offsets.setdefault(record.partition, record.offset)
        return Position(topic=topic, partition=records[0].partition, offset=records[0].offset)

    def cancel(self, request: Request, reason: str) -> None:
        self._cancels.add(
            Cancel(
                request_id=request.id,
                deadline_ms=request.deadline_ms,
                reason=reason[:REASON_LENGTH],
            )
        )

    def release(self, requests: Sequence[Request]) -> None:
        if self._calls.remove(requests):
            self._router.release(requests)

    async def lookup(self, position: Position) -> Request:
        self._check_link()
        try:
            async with loop_timeout(ANSWER_SECONDS):
                request = await replay.lookup(self._connection, position)
        except TRANSIENT as error:
            raise UnavailableError(await self._connection.report(error)) from error
        # Kafka deletes whole segments, some time after it may.
        if now_ms() > request.deadline_ms + self._lifetime.resume_window * 1000:
            raise ExpiredStreamError
        return request

    def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        return replay.replay(self._connection, self.watch, request)

    async def _connect(self) -> dict[Partition, range]:
        await self.watch.keep(self._specs)
        await self._topics.warn_of_short_retention(self._specs)
        await self._announcer.announce()  # before it has reply topics, or `prune` might take them
        await self._requests.connect()
        return await reader.bounds(self._connection, [control.statuses(self._connection)])

    async def _check_size(self, topic: str, requests: Sequence[Request]) -> None:
        size = max(request.ByteSize() for request in requests) + FRAMING_BYTES
        if size > LARGE_RECORD_BYTES:
            limit = await self._topics.max_message_bytes(topic)
            if limit is not None and size > limit:
                raise TooLargeError(
                    f"the request takes {size} bytes in Kafka, and the max.message.bytes of "
                    f"{topic} is {limit}"
                )

    def _route(
        self, model_key: str, topic: str, requests: Sequence[Request]
    ) -> list[tuple[int, Request]]:
        self.engines(model_key)
        self._router.pin(model_key, requests)
        count = self.watch.present[topic].partitions
        routes = []
        # The samples of one prompt stay together, to compute it once.
        for _, group in groupby(requests, key=lambda request: request.prompt):
            samples = list(group)
            partition = self._router.partition(model_key, samples)
            if partition is None or partition >= count:
                for request in samples:
                    if lack := self._router.lack(model_key, request):
                        raise UnavailableError(f"no engine that is up has {lack}")
                partition = random.randrange(count)  # in a rebalance; someone will own it soon
            routes += [(partition, request) for request in samples]
        return routes

    async def _send(self, topic: str, routes: list[tuple[int, Request]]) -> Sequence[Record]:
        writer = self._requests
        try:
            async with loop_timeout(ANSWER_SECONDS):
                stored = [
                    await writer.enqueue(topic, partition, request.SerializeToString())
                    for partition, request in routes
                ]
                return await asyncio.gather(*stored) if len(stored) > 1 else [await stored[0]]
        except (*TRANSIENT, RefusedError) as error:
            if writer is self._requests:  # one refused batch wedges an idempotent producer
                self._requests = Writer(self._connection, self.watch, idempotent=True)
            self._tasks.create_task(writer.aclose())
            if isinstance(error, OVERSIZE):
                raise TooLargeError(
                    f"the request is larger than the max.message.bytes of {topic}"
                ) from error
            raise UnavailableError(await self._connection.report(error)) from error

    def _check_link(self) -> None:
        """Hearing its own sign of life shows that this gateway can both write and read."""
        control_topic = self._connection.names.control
        if problem := self._announcer.outage or self.watch.problem([control_topic]):
            raise UnavailableError(problem)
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
                self._calls.deliver(event)
