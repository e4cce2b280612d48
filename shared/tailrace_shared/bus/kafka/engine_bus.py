"""An engine's end of the Kafka bus."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Mapping, Sequence

from tailrace_shared.bus.interface import Worker
from tailrace_shared.bus.kafka import control, reader
from tailrace_shared.bus.kafka.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.member import consume
from tailrace_shared.bus.kafka.records import Partition, Record
from tailrace_shared.bus.kafka.relay import Relay
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.bus.kafka.topics import Topics
from tailrace_shared.bus.kafka.work_queue import WorkQueue
from tailrace_shared.bus.kafka.writer import Writer
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import Control, EngineStatus, Event

HANDOVER_SECONDS = 2
SEARCH_SECONDS = 60


class KafkaLog(Writer):
    async def read(
        self, spans: Mapping[Partition, range], accept: Callable[[Record], None]
    ) -> bool:
        try:
            async with asyncio.timeout(SEARCH_SECONDS):
                await reader.read_spans(self._connection, spans, accept)
        except TRANSIENT as error:
            await self._connection.report(error)
            return False
        return True


class KafkaEngineBus:
    def __init__(
        self, connection: Connection, lifetime: LifetimeSettings, intake: IntakeSettings
    ) -> None:
        self.engine_id = f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}"
        self.joined = asyncio.Event()
        self._connection, self._intake = connection, intake
        self._topics = Topics(connection, lifetime)
        self._log = KafkaLog(connection, self._topics)
        self._cancelled = control.Cancelled()
        self._announcer = control.Announcer(connection, self._topics, self._log, self._status)
        self._queues: list[WorkQueue] = []
        self._leaving = False

    async def serve(self, worker: Worker) -> None:
        self._worker, connection = worker, self._connection
        await connection.keep_trying(
            lambda: self._topics.ensure(self._topics.for_models([worker.card.key]))
        )
        offsets = await connection.keep_trying(self._replay_cancels)
        async with contextlib.aclosing(self._log), asyncio.TaskGroup() as tasks:
            self._relay = Relay(worker, self._log, connection.names, self._cancelled, tasks)
            tasks.create_task(reader.follow(connection, offsets, self._on_cancels))
            for jobs in False, True:
                topic = connection.names.requests(worker.card.key, jobs=jobs)
                self._queues.append(queue := WorkQueue(self._relay, self._intake.read_ahead))
                tasks.create_task(consume(connection, topic, topic, queue))
            try:
                for queue in self._queues:
                    await queue.joined.wait()
                self.joined.set()
                await self._announcer.run()
            finally:
                await self._hand_over()

    @property
    def problem(self) -> str | None:
        """Why it cannot take requests now."""
        if not self.joined.is_set():
            return self._connection.problem or "it has not joined its consumer groups yet"
        return "it is shutting down" if self._leaving else self._announcer.outage

    def backlog(self) -> int:
        return sum(queue.backlog for queue in self._queues)

    def emit(self, events: Sequence[Event]) -> None:
        self._relay.emit(events)

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        self._relay.emit([event], lambda _: then())

    async def _replay_cancels(self) -> dict[Partition, int]:
        spans = await reader.bounds(self._connection, [control.cancels(self._connection)])
        await reader.read_spans(self._connection, spans, self._on_cancels)
        return {partition: span.stop for partition, span in spans.items()}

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
            request_partitions=requests.lanes,
            job_partitions=jobs.lanes,
            leaving=self._leaving,
        )
        return Control(engine=status)

    async def _hand_over(self) -> None:
        """Only saves the next owner time: all of it may fail, as if this engine were killed."""
        self._leaving = True
        for queue in self._queues:
            queue.stop_taking()
        self._relay.release_all()
        with contextlib.suppress(*TRANSIENT):
            async with asyncio.timeout(HANDOVER_SECONDS):
                await self._announcer.announce()
                while not self._relay.settled:  # noqa: ASYNC110 - once, at exit
                    await asyncio.sleep(0.005)
                for queue in self._queues:
                    await queue.flush()
        for queue in self._queues:
            queue.leave()
