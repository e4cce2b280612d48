"""An engine's end of the Kafka bus."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Collection, Mapping, Sequence

from prometheus_client import CollectorRegistry

from tailrace_shared.bus.interface import Worker
from tailrace_shared.bus.kafka.client import control, reader
from tailrace_shared.bus.kafka.client.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.follower import Follower
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.engine.failover import FailoverHandler
from tailrace_shared.bus.kafka.engine.peers import KafkaPeers
from tailrace_shared.bus.kafka.queue.consumer import consume
from tailrace_shared.bus.kafka.queue.work_queue import TenantSharing, WorkQueue
from tailrace_shared.bus.kafka.records import MalformedError, Partition, Record, parse
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.fleet import OUT_OF_ORDER
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.telemetry import metrics
from tailrace_shared.v1.events_pb2 import Control, EngineStatus, Event, Request

LEAVE_TIMEOUT_SECONDS = 2
READ_TIMEOUT_SECONDS = 60


class KafkaReplyLog(Writer):
    """Implements `outbox.ReplyLog`."""

    async def read(
        self, spans: Mapping[Partition, range], accept: Callable[[Record], None]
    ) -> bool:
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                await reader.read_spans(self._connection, spans, accept)
        except TRANSIENT as error:
            await self._connection.report(error)
            return False
        return True

    async def topic_ids(self, topics: Collection[str]) -> Mapping[str, bytes]:
        found = await self._connection.keep_trying(lambda: self._watch.topics.describe(topics))
        return {name: info.id for name, info in found.items()}


class KafkaEngineBus:
    """Implements `EngineBus` with a work queue for interactive requests and one for jobs."""

    def __init__(
        self, connection: Connection, lifetime: LifetimeSettings, intake: IntakeSettings
    ) -> None:
        self.engine_id = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}"
        self.joined = asyncio.Event()
        self._connection = connection
        self._intake = intake
        self._topics = Topics(connection, lifetime)
        self._watch = TopicWatch(connection, self._topics)
        self._log = KafkaReplyLog(connection, self._watch)
        self._peers: KafkaPeers | None = None
        self._cancelled = control.CancelledRequests()
        self._heartbeats = control.HeartbeatSender(connection, self._log, self._status)
        self._queues: list[WorkQueue] = []
        self._leaving = False

    async def serve(self, worker: Worker) -> None:
        self._worker = worker
        connection = self._connection
        model_key = worker.card.key
        self._specs = self._topics.for_models([model_key])
        await connection.keep_trying(lambda: self._watch.keep(self._specs))
        peers = KafkaPeers(
            engine_id=self.engine_id,
            model_key=model_key,
            writer=self._log,
            handover_timeout=self._intake.handover_timeout,
        )
        self._peers = peers
        sharing = TenantSharing(
            tenant_of=tenant_of,
            may_reorder=lambda: peers.all_have(OUT_OF_ORDER),
            look_ahead_bytes=self._intake.look_ahead_bytes,
        )
        async with contextlib.aclosing(self._log), asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch.run())
            offsets = await connection.keep_trying(self._replay_cancels)
            tasks.create_task(Follower(connection, self._watch, offsets, self._on_control).run())
            self._failover = FailoverHandler(
                worker=worker,
                log=self._log,
                peers=peers,
                names=connection.names,
                cancelled=self._cancelled,
                tasks=tasks,
            )
            for jobs in False, True:
                topic = connection.names.requests(model_key, jobs=jobs)
                queue = WorkQueue(self._failover, self._intake.read_ahead, sharing)
                self._queues.append(queue)
                tasks.create_task(
                    consume(connection, self._topics, topic, group=topic, queue=queue)
                )
            try:
                for queue in self._queues:
                    await queue.joined.wait()
                self.joined.set()
                await self._heartbeats.run()
            finally:
                await self._leave()

    @property
    def problem(self) -> str | None:
        """Why the engine cannot take requests now, or None if it can."""
        if not self.joined.is_set():
            return self._connection.problem or "it has not joined its consumer groups yet"
        if self._leaving:
            return "it is shutting down"
        return self._heartbeats.outage or self._watch.problem(spec.name for spec in self._specs)

    def publish(self, registry: CollectorRegistry) -> None:
        metrics.watch(
            registry,
            "tailrace:handovers_total",
            "Requests passed on to an engine that can serve them.",
            lambda: self._peers.handovers if self._peers else 0,
        )

    def backlog(self) -> int:
        return sum(queue.backlog for queue in self._queues)

    def emit(self, events: Sequence[Event]) -> None:
        self._failover.emit(events)

    def offer(self, worker: Worker, request: Request, *, was_running: bool) -> None:
        self._failover.offer(request.id, was_running=was_running)

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        self._failover.emit([event], on_stored=lambda offset: then())

    async def _replay_cancels(self) -> dict[Partition, int]:
        """Read the cancels that were sent before this engine started.

        Returns the offsets from which to follow the control topic.
        """
        heartbeats = control.heartbeat_partition(self._connection)
        cancels = control.cancel_partition(self._connection)
        spans = await reader.fetch_spans(self._connection, [heartbeats, cancels])
        await reader.read_spans(self._connection, {cancels: spans[cancels]}, self._on_cancels)
        return {partition: span.stop for partition, span in spans.items()}

    def _on_control(self, record: Record) -> None:
        if record.partition == control.cancel_partition(self._connection).partition:
            self._on_cancels(record)
        elif self._peers:
            self._peers.on_heartbeat(record)

    def _on_cancels(self, record: Record) -> None:
        for message in reader.messages(Control, record):
            for cancel in message.cancels:
                self._cancelled.add(cancel)
                self._worker.cancel(cancel.request_id)

    def _status(self) -> Control:
        requests, jobs = self._queues
        status = EngineStatus(
            engine_id=self.engine_id,
            card=self._worker.card,
            load=self._worker.load,
            request_partitions=requests.partitions,
            job_partitions=jobs.partitions,
            leaving=self._leaving,
            holder=self._failover.holder_id,
        )
        return Control(engine=status)

    async def _leave(self) -> None:
        """Store the last events and commits, so that other engines can take over at once.

        This only saves time. If any of it fails, they take over as if this engine were killed.
        """
        self._leaving = True
        for queue in self._queues:
            queue.stop_taking()
        self._failover.release_all()
        with contextlib.suppress(*TRANSIENT):
            async with asyncio.timeout(LEAVE_TIMEOUT_SECONDS):
                await self._heartbeats.send()
                while not self._failover.is_flushed:  # noqa: ASYNC110 - it runs once, at exit
                    await asyncio.sleep(0.005)
                for queue in self._queues:
                    await queue.flush()
        for queue in self._queues:
            queue.leave()


def tenant_of(record: Record) -> str:
    try:
        return parse(Request, record.value).tenant
    except MalformedError:
        return ""  # it becomes a dead letter when it is begun
