"""Writes an engine's events to their reply partitions.

The outbox promises:
- The events for one partition are stored in the order of their `put`, and a failed send leaves no
  gap. Only one record is in flight for each partition, and it is sent again until it is stored.
  The events that arrive meanwhile share the next record.
- For each event, exactly one callback follows, unless the engine stops first: `on_stored` once
  Kafka has acknowledged the event, or `on_refusal` if Kafka will never take it.

The caller must:
- Read the events through `events.Fold`. A record whose acknowledgement was lost is stored twice,
  so any other reader would repeat tokens.
- End a request when one of its events is refused. Its later events would follow a gap, so every
  reader would drop them.
- Leave an event unchanged after `put`, since it is serialized later.
- Neither block nor raise in a callback. An exception there ends the engine's task group.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from tailrace_shared.bus.kafka.records import OversizeError, Partition, Record, RefusedError
from tailrace_shared.events import FORMAT_VERSION
from tailrace_shared.v1.events_pb2 import Event, EventBatch

TARGET_RECORD_BYTES = 512 << 10

OnStored = Callable[[int], None]  # receives the offset of the record that holds the event


class ReplyLog(Protocol):
    """What an engine needs of Kafka, apart from its work queues."""

    async def append(self, topic: str, partition: int, value: bytes, /) -> int:
        """Store a record, perhaps more than once, and return its offset, or raise RefusedError."""

    async def read(
        self, spans: Mapping[Partition, range], accept: Callable[[Record], None]
    ) -> bool:
        """Pass the spans' records to `accept`. Return False if the read failed part of the way."""

    async def topic_ids(self, topics: Collection[str]) -> Mapping[str, bytes]:
        """Kafka's ids for those of the topics that exist."""

    async def dead_letter(self, record: Record, reason: str) -> None:
        """Copy a record to the dead letters, and return once the copy is stored."""


@dataclass(slots=True)
class PendingEvents:
    """One partition's events that are not stored yet, with a callback or None for each."""

    events: list[Event] = field(default_factory=list)
    callbacks: list[OnStored | None] = field(default_factory=list)


class Outbox:
    def __init__(
        self,
        log: ReplyLog,
        tasks: asyncio.TaskGroup,
        on_refusal: Callable[[Event, RefusedError], None],
    ) -> None:
        self._log = log
        self._tasks = tasks
        self._on_refusal = on_refusal
        self._pending: dict[Partition, PendingEvents] = {}

    @property
    def is_empty(self) -> bool:
        return not self._pending

    def put(self, partition: Partition, event: Event, on_stored: OnStored | None = None) -> None:
        pending = self._pending.get(partition)
        if pending is None:
            pending = PendingEvents()
            self._pending[partition] = pending
            self._tasks.create_task(self._drain(partition, pending))
        pending.events.append(event)
        pending.callbacks.append(on_stored)

    async def _drain(self, partition: Partition, pending: PendingEvents) -> None:
        max_events = None  # in one record; set once the topic has refused a record as too large
        while pending.events:
            count, value = encode_batch(pending.events[:max_events])
            try:
                offset = await self._log.append(*partition, value)
            except RefusedError as error:
                if isinstance(error, OversizeError) and count > 1:
                    max_events = count // 2
                    continue
                for event in pending.events[:count]:
                    self._on_refusal(event, error)
            else:
                for on_stored in pending.callbacks[:count]:
                    if on_stored:
                        on_stored(offset)
            del pending.events[:count]
            del pending.callbacks[:count]
        del self._pending[partition]


def encode_batch(events: list[Event]) -> tuple[int, bytes]:
    """Serialize the first events, within TARGET_RECORD_BYTES if possible. Also return how many."""
    count = len(events)
    while True:
        value = EventBatch(version=FORMAT_VERSION, events=events[:count]).SerializeToString()
        if count == 1 or len(value) <= TARGET_RECORD_BYTES:
            return count, value
        count //= 2
