"""A gateway's end of the Kafka bus."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Sequence
from itertools import groupby

from prometheus_client import CollectorRegistry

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
from tailrace_shared.bus.kafka.gateway.rescue import Rescue, Whereabouts, plan_rescues
from tailrace_shared.bus.kafka.records import Partition, Record, RefusedError
from tailrace_shared.bus.kafka.routing import HEARTBEATS_UNTIL_DEAD, Router
from tailrace_shared.errors import ExpiredStreamError, RequestError, TooLargeError, UnavailableError
from tailrace_shared.events import now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.telemetry import metrics
from tailrace_shared.v1.events_pb2 import (
    Cancel,
    Control,
    EngineStatus,
    Event,
    EventBatch,
    Position,
    Request,
)

BROKER_TIMEOUT_SECONDS = 5
FLUSH_TIMEOUT_SECONDS = 1
MAX_REASON_CHARACTERS = 200
# A larger request is checked against its topic's limit first: a refusal can fail other calls too.
LARGE_RECORD_BYTES = 256 << 10
FRAMING_BYTES = 1 << 10  # room for what Kafka adds to a record, and a handover to a request


class KafkaGatewayBus:
    """Implements `GatewayBus`. It refuses every call until `run` has connected."""

    def __init__(
        self,
        connection: Connection,
        lifetime: LifetimeSettings,
        model_keys: Sequence[str],
        gateway_id: str,
        pool_size: int,
    ) -> None:
        self._topics = Topics(connection, lifetime)
        watch = TopicWatch(connection, self._topics)
        self.watch = watch
        self.replies = ReplyPool(connection, watch, gateway_id, pool_size, self._on_events)
        self._connection = connection
        self._lifetime = lifetime
        self._gateway_id = gateway_id
        self._specs = self._topics.for_models(model_keys)
        self._router = Router()
        self._calls = OpenCalls(connection, watch, self.replies)
        # It is idempotent because a request that is stored twice would run twice.
        self._request_writer = Writer(connection, watch, idempotent=True)
        self._control_writer = Writer(connection, watch)
        self._cancels = control.CancelSender(connection, self._control_writer)
        self._heartbeats = control.HeartbeatSender(
            connection, self._control_writer, lambda: Control(gateway_id=gateway_id)
        )
        # How many heartbeats this gateway had sent when it last read one of its own back.
        self._last_echo: int | None = None
        self._whereabouts: dict[bytes, Whereabouts] = {}  # of the open calls' requests
        self._num_rescues = 0

    async def run(self) -> None:
        """Connect, however long that takes, and stay connected until cancelled."""
        connection = self._connection
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._tasks.create_task(self.watch.run())
                spans = await connection.keep_trying(self._connect)
                ends = {partition: span.stop for partition, span in spans.items()}
                follower = Follower(connection, self.watch, ends, self._on_heartbeat)
                for part in follower, self.replies, self._calls, self._cancels:
                    self._tasks.create_task(part.run())
                try:
                    await self._heartbeats.run()
                finally:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._cancels.flush(), FLUSH_TIMEOUT_SECONDS)
        finally:
            await asyncio.gather(self._request_writer.aclose(), self._control_writer.aclose())

    def publish(self, registry: CollectorRegistry) -> None:
        self.replies.publish(registry)
        metrics.watch(
            registry,
            "tailrace:rescues_total",
            "Requests moved away from an engine that had fallen silent.",
            lambda: self._num_rescues,
        )

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        self._check_available(model_key)
        return [engine.status for engine in self._router.live(model_key)]

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        self._check_available(model_key)
        topic = self._connection.names.requests(model_key, jobs=requests[0].is_job)
        call = self._calls.add(topic, requests, sink)
        tracked = [Whereabouts.of(model_key, request) for request in requests]
        self._whereabouts.update((each.request.id, each) for each in tracked)
        try:
            async with loop_timeout(BROKER_TIMEOUT_SECONDS):
                await self._check_size(topic, requests)
                await self._calls.assign_reply_topic(call)
        except TRANSIENT as error:
            self._check_available(model_key)  # which may know a more exact cause
            raise UnavailableError(await self._connection.report(error)) from error
        try:
            records = await self._send(topic, self._route(model_key, topic, requests))
        except UnavailableError:
            if not self._calls.was_topic_replaced(call):
                raise
            # The new topic may lack the partitions that were chosen in the old one.
            self._router.release(requests)
            records = await self._send(topic, self._route(model_key, topic, requests))
        for whereabouts, record in zip(tracked, records, strict=True):
            whereabouts.partition = record.partition
            call.first_offsets.setdefault(record.partition, record.offset)
        return Position(topic=topic, partition=records[0].partition, offset=records[0].offset)

    def cancel(self, request: Request, reason: str) -> None:
        self._cancels.add(
            Cancel(
                request_id=request.id,
                deadline_ms=request.deadline_ms,
                reason=reason[:MAX_REASON_CHARACTERS],
            )
        )

    def release(self, requests: Sequence[Request]) -> None:
        if self._calls.remove(requests):
            self._router.release(requests)
            for request in requests:
                del self._whereabouts[request.id]

    async def lookup(self, position: Position) -> Request:
        self._check_connected()
        try:
            async with loop_timeout(BROKER_TIMEOUT_SECONDS):
                request = await replay.lookup(self._connection, position)
        except TRANSIENT as error:
            raise UnavailableError(await self._connection.report(error)) from error
        # Kafka keeps records for longer than their retention, so their presence is not enough.
        if now_ms() > request.deadline_ms + self._lifetime.resume_window * 1000:
            raise ExpiredStreamError
        return request

    def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        return replay.replay(self._connection, self.watch, request)

    async def _connect(self) -> dict[Partition, range]:
        """Create the topics, and return the offsets that the partition of heartbeats holds."""
        await self.watch.keep(self._specs)
        await self._topics.warn_of_short_retention(self._specs)
        # The first heartbeat comes before the reply topics, or `topics prune` might delete them.
        await self._heartbeats.send()
        await self._request_writer.connect()
        heartbeats = control.heartbeat_partition(self._connection)
        return await reader.fetch_spans(self._connection, [heartbeats])

    async def _check_size(self, topic: str, requests: Sequence[Request]) -> None:
        size = max(request.ByteSize() for request in requests) + FRAMING_BYTES
        if size > LARGE_RECORD_BYTES:
            limit = await self._topics.max_message_bytes(topic)
            if limit is not None and size > limit:
                advice = ": send fewer or smaller images" if requests[0].images else ""
                raise TooLargeError(
                    f"the request takes {size} bytes in Kafka, and the max.message.bytes of "
                    f"{topic} is {limit}{advice}"
                )

    def _route(
        self, model_key: str, topic: str, requests: Sequence[Request]
    ) -> list[tuple[int, Request]]:
        """Pair each request with the partition that it should go to."""
        self._check_available(model_key)
        self._router.pin_weights(model_key, requests)
        num_partitions = self.watch.present[topic].partitions
        routes = []
        # The samples of one prompt go to one engine, so that the prompt is computed once.
        for _, group in groupby(requests, key=lambda request: request.prompt):
            samples = list(group)
            partition = self._router.choose_partition(model_key, samples)
            if partition is None or partition >= num_partitions:
                for request in samples:
                    missing = self._router.shortfall(model_key, request)
                    if missing:
                        raise UnavailableError(f"no engine that is up has {missing}")
                # The group is rebalancing, and every partition will soon have an owner.
                partition = random.randrange(num_partitions)
            routes += [(partition, request) for request in samples]
        return routes

    async def _send(self, topic: str, routes: list[tuple[int, Request]]) -> Sequence[Record]:
        writer = self._request_writer
        try:
            async with loop_timeout(BROKER_TIMEOUT_SECONDS):
                stored = [
                    await writer.enqueue(topic, partition, request.SerializeToString())
                    for partition, request in routes
                ]
                if len(stored) == 1:  # the usual case, in which `gather` would only add delay
                    return [await stored[0]]
                return await asyncio.gather(*stored)
        except (*TRANSIENT, RefusedError) as error:
            # After one refused batch, an idempotent producer can send nothing more.
            if writer is self._request_writer:
                self._request_writer = Writer(self._connection, self.watch, idempotent=True)
            self._tasks.create_task(writer.aclose())
            if isinstance(error, OVERSIZE):
                raise TooLargeError(
                    f"the request is larger than the max.message.bytes of {topic}"
                ) from error
            raise UnavailableError(await self._connection.report(error)) from error

    def _check_available(self, model_key: str) -> None:
        """Raise UnavailableError unless Kafka, the model's topics and one of its engines are up."""
        self._check_connected()
        names = self._connection.names
        request_topics = names.requests(model_key), names.requests(model_key, jobs=True)
        problem = self.watch.problem([*request_topics, self.replies.shared_topic])
        if problem:
            raise UnavailableError(problem)
        if self._router.live(model_key):
            return
        message = f"no engine is serving {model_key}"
        others = ", ".join(sorted({engine.status.card.key for engine in self._router.live()}))
        if others:
            message += f" (engines serve {others}; the name, config and tokenizer must match)"
        raise UnavailableError(message)

    def _check_connected(self) -> None:
        """Raise UnavailableError unless this gateway can both write to Kafka and read from it."""
        problem = self._heartbeats.outage or self.watch.problem([self._connection.names.control])
        if problem:
            raise UnavailableError(problem)
        hears_itself = (
            self._last_echo is not None
            and self._heartbeats.attempts - self._last_echo <= HEARTBEATS_UNTIL_DEAD
        )
        if not hears_itself or not self.replies.ready.is_set():
            waiting = f"waiting for Kafka at {self._connection.settings.kafka}"
            raise UnavailableError(self._connection.problem or waiting)

    def _on_heartbeat(self, record: Record) -> None:
        for message in reader.messages(Control, record):
            if message.HasField("engine"):
                self._router.update(message.engine)
            elif message.gateway_id == self._gateway_id:
                self._last_echo = self._heartbeats.attempts
                self._router.heartbeats += 1
                self._start_rescues()

    def _start_rescues(self) -> None:
        for rescue in plan_rescues(self._router, self._whereabouts.values()):
            self._tasks.create_task(self._rescue(rescue, rescue.whereabouts.partition))
            rescue.whereabouts.partition = None

    async def _rescue(self, rescue: Rescue, old_partition: int | None) -> None:
        whereabouts, copy, partition = rescue
        topic = self._connection.names.requests(whereabouts.model_key, jobs=copy.is_job)
        try:
            [record] = await self._send(topic, [(partition, copy)])
        except RequestError:
            whereabouts.partition = old_partition  # the next heartbeat tries again
            return
        whereabouts.on_copy_stored(copy, partition)
        self._calls.note_copy(copy, record)
        self._num_rescues += 1

    def _on_events(self, record: Record) -> None:
        for batch in reader.messages(EventBatch, record):
            for event in batch.events:
                whereabouts = self._whereabouts.get(event.request_id)
                if whereabouts and whereabouts.observe(event, self._router.heartbeats):
                    self.cancel(whereabouts.request, "another engine has answered it")
                self._calls.deliver(event)
