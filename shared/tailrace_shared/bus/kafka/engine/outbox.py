"""Writes events to their reply partitions, in order and with no gap."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tailrace_shared.bus.kafka.records import OversizeError, Partition, Record, RefusedError
from tailrace_shared.events import FORMAT_VERSION
from tailrace_shared.v1.events_pb2 import Event, EventBatch

TARGET_RECORD_BYTES = 512 << 10

Stored = Callable[[int], None]  # is given the record's offset


class Log(Protocol):
    """What an engine needs of Kafka beside its work queues."""

    async def append(self, topic: str, partition: int, value: bytes, /) -> int:
        """Try until it is stored, perhaps more than once, or raise RefusedError."""

    async def read(
        self, spans: Mapping[Partition, range], accept: Callable[[Record], None]
    ) -> bool:
        """False if it failed on the way."""

    async def topic_ids(self, topics: Collection[str]) -> Mapping[str, bytes]: ...

    async def dead_letter(self, record: Record, reason: str) -> None: ...


@dataclass(slots=True)
class Pending:
    events: list[Event] = field(default_factory=list)
    callbacks: list[Stored | None] = field(default_factory=list)


class Outbox:
    """One record is in flight for each partition, and is sent again until it is stored.

    So a failed send needs no repair: nothing can pass it, and readers drop its repeats. Events
    that come meanwhile share the next record.
    """

    def __init__(
        self, log: Log, tasks: asyncio.TaskGroup, on_refusal: Callable[[Event, RefusedError], None]
    ) -> None:
        self._log, self._tasks, self._on_refusal = log, tasks, on_refusal
        self._pending: dict[Partition, Pending] = {}

    @property
    def empty(self) -> bool:
        return not self._pending

    def put(self, partition: Partition, event: Event, then: Stored | None = None) -> None:
        if not (pending := self._pending.get(partition)):
            pending = self._pending[partition] = Pending()
            self._tasks.create_task(self._drain(partition, pending))
        pending.events.append(event)
        pending.callbacks.append(then)

    async def _drain(self, partition: Partition, pending: Pending) -> None:
        most = None
        while pending.events:
            count, value = encode(pending.events[:most])
            try:
                offset = await self._log.append(*partition, value)
            except RefusedError as error:
                if isinstance(error, OversizeError) and count > 1:
                    most = count // 2
                    continue
                for event in pending.events[:count]:
                    self._on_refusal(event, error)
            else:
                for then in filter(None, pending.callbacks[:count]):
                    then(offset)
            del pending.events[:count], pending.callbacks[:count]
        del self._pending[partition]


def encode(events: list[Event]) -> tuple[int, bytes]:
    """One record of as many of the first events as keep it small, and their count."""
    count = len(events)
    while True:
        value = EventBatch(version=FORMAT_VERSION, events=events[:count]).SerializeToString()
        if count == 1 or len(value) <= TARGET_RECORD_BYTES:
            return count, value
        count //= 2
