"""The control topic: who is alive, and which requests are cancelled."""

import asyncio
import heapq
from collections.abc import Callable

import structlog

from tailrace_shared.bus.kafka.client.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.timeout import loop_timeout
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.records import Partition, RefusedError
from tailrace_shared.events import FORMAT_VERSION, now_ms
from tailrace_shared.v1.events_pb2 import Cancel, Control

log = structlog.get_logger()

ANNOUNCE_SECONDS = 0.5
PATIENCE_SECONDS = 1.5
CANCELS_IN_A_RECORD = 2000


def statuses(connection: Connection) -> Partition:
    return Partition(connection.names.control, 0)


def cancels(connection: Connection) -> Partition:
    return Partition(connection.names.control, 1)


class Announcer:
    """Sends a service's signs of life, and so is the first to notice that Kafka is gone."""

    def __init__(
        self, connection: Connection, writer: Writer, status: Callable[[], Control]
    ) -> None:
        self.outage: str | None = None
        self.attempts = 0
        self._connection = connection
        self._writer, self._status = writer, status

    async def announce(self) -> None:
        self.attempts += 1
        status = self._status()
        status.version = FORMAT_VERSION
        async with loop_timeout(PATIENCE_SECONDS):
            partition = statuses(self._connection)
            await (await self._writer.enqueue(*partition, status.SerializeToString()))

    async def run(self) -> None:
        while True:
            try:
                await self.announce()
            except TRANSIENT as error:
                # A slow answer alone is no outage.
                self.outage = await self._connection.diagnose()
                await self._connection.report(error)
            else:
                self.outage = None
                self._connection.recovered()
            await asyncio.sleep(ANNOUNCE_SECONDS)


class CancelSender:
    def __init__(self, connection: Connection, writer: Writer) -> None:
        self._partition, self._writer = cancels(connection), writer
        self._waiting: list[Cancel] = []
        self._news, self._sent = asyncio.Event(), asyncio.Event()
        self._sent.set()

    def add(self, cancel: Cancel) -> None:
        self._waiting.append(cancel)
        self._news.set()
        self._sent.clear()

    async def flush(self) -> None:
        await self._sent.wait()

    async def run(self) -> None:
        while await self._news.wait():
            while batch := self._waiting[:CANCELS_IN_A_RECORD]:
                record = Control(version=FORMAT_VERSION, cancels=batch).SerializeToString()
                try:
                    await self._writer.append(*self._partition, record)
                except RefusedError as error:
                    log.error("cancels were refused", count=len(batch), reason=str(error))
                del self._waiting[: len(batch)]
            self._news.clear()
            self._sent.set()


class Cancelled:
    """Ids of cancelled requests, each kept until its deadline, as it may not have arrived yet."""

    def __init__(self) -> None:
        self._ids: set[bytes] = set()
        self._deadlines: list[tuple[int, bytes]] = []

    def __contains__(self, request_id: object) -> bool:
        return request_id in self._ids

    def add(self, cancel: Cancel) -> None:
        self._ids.add(cancel.request_id)
        heapq.heappush(self._deadlines, (cancel.deadline_ms, cancel.request_id))
        now = now_ms()
        while self._deadlines and self._deadlines[0][0] < now:
            self._ids.discard(heapq.heappop(self._deadlines)[1])
