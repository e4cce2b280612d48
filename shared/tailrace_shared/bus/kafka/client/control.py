"""The control topic, which carries every service's heartbeats and the cancels of requests."""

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

HEARTBEAT_INTERVAL_SECONDS = 0.25
HEARTBEAT_TIMEOUT_SECONDS = 1.5
MAX_CANCELS_PER_RECORD = 2000


def heartbeat_partition(connection: Connection) -> Partition:
    return Partition(connection.names.control, 0)


def cancel_partition(connection: Connection) -> Partition:
    return Partition(connection.names.control, 1)


class HeartbeatSender:
    """Publishes a service's status four times a second, and so is first to notice an outage."""

    def __init__(
        self, connection: Connection, writer: Writer, status: Callable[[], Control]
    ) -> None:
        self.outage: str | None = None  # why no broker can be reached
        self.attempts = 0
        self._connection = connection
        self._writer = writer
        self._status = status

    async def send(self) -> None:
        self.attempts += 1
        status = self._status()
        status.version = FORMAT_VERSION
        partition = heartbeat_partition(self._connection)
        async with loop_timeout(HEARTBEAT_TIMEOUT_SECONDS):
            stored = await self._writer.enqueue(*partition, status.SerializeToString())
            await stored

    async def run(self) -> None:
        while True:
            try:
                await self.send()
            except TRANSIENT as error:
                # A slow answer alone is not an outage, so check whether a broker can be reached.
                self.outage = await self._connection.diagnose()
                await self._connection.report(error)
            else:
                self.outage = None
                self._connection.report_recovery()
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)


class CancelSender:
    """Writes a gateway's cancels in the background, many to a record."""

    def __init__(self, connection: Connection, writer: Writer) -> None:
        self._partition = cancel_partition(connection)
        self._writer = writer
        self._unsent: list[Cancel] = []
        self._has_unsent = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._all_sent.set()

    def add(self, cancel: Cancel) -> None:
        self._unsent.append(cancel)
        self._has_unsent.set()
        self._all_sent.clear()

    async def flush(self) -> None:
        await self._all_sent.wait()

    async def run(self) -> None:
        while True:
            await self._has_unsent.wait()
            while self._unsent:
                batch = self._unsent[:MAX_CANCELS_PER_RECORD]
                value = Control(version=FORMAT_VERSION, cancels=batch).SerializeToString()
                try:
                    await self._writer.append(*self._partition, value)
                except RefusedError as error:
                    log.error("cancels were refused", count=len(batch), reason=str(error))
                del self._unsent[: len(batch)]
            self._has_unsent.clear()
            self._all_sent.set()


class CancelledRequests:
    """The ids of cancelled requests.

    A cancel can reach an engine before its request does, so each id is kept until its deadline.
    """

    def __init__(self) -> None:
        self._ids: set[bytes] = set()
        self._deadlines: list[tuple[int, bytes]] = []  # a heap

    def __contains__(self, request_id: object) -> bool:
        return request_id in self._ids

    def add(self, cancel: Cancel) -> None:
        self._ids.add(cancel.request_id)
        heapq.heappush(self._deadlines, (cancel.deadline_ms, cancel.request_id))
        now = now_ms()
        while self._deadlines and self._deadlines[0][0] < now:
            _, expired_id = heapq.heappop(self._deadlines)
            self._ids.discard(expired_id)
