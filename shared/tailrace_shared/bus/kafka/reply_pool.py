"""A gateway's reply topics, created and read before any call needs them."""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry

from tailrace_shared.bus.kafka import reader
from tailrace_shared.bus.kafka.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.names import SHARED
from tailrace_shared.bus.kafka.records import Partition, Record
from tailrace_shared.bus.kafka.topics import Topics
from tailrace_shared.telemetry.metrics import watch
from tailrace_shared.v1.events_pb2 import Position

SHARD_SIZE = 32  # every fetch names all of a consumer's partitions, the idle ones too
LOW_WATER = 8
REGROW_SECONDS = 30

Offsets = dict[Partition, int]


class ReplyPool:
    def __init__(
        self,
        connection: Connection,
        topics: Topics,
        gateway_id: str,
        size: int,
        accept: Callable[[Record], None],
    ) -> None:
        self.ready = asyncio.Event()
        self._connection, self._topics, self._accept = connection, topics, accept
        self._gateway_id, self._size = gateway_id, size
        self._pool: list[tuple[Partition, Offsets]] = []
        self._free: list[int] = []  # a heap: the lowest go first, so the higher shards stay idle
        self._leased: dict[str, int] = {}
        self._low = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._shared = await self._connection.keep_trying(lambda: self._open([SHARED], tasks))
            self._shared_turns = itertools.cycle(list(self._shared))
            while (count := len(self._pool)) < self._size:
                try:
                    shard = range(count, min(count + SHARD_SIZE, self._size))
                    offsets = await self._open(shard, tasks)
                except TRANSIENT as error:
                    await self._connection.report(error)
                    self.ready.set()  # the shared topic will do
                    await asyncio.sleep(REGROW_SECONDS)
                    continue
                self._pool += [(partition, offsets) for partition in offsets]
                self._free += shard
                self.ready.set()
                self._low.clear()
                if len(self._free) >= LOW_WATER:
                    await self._low.wait()
            self.ready.set()

    def publish(self, registry: CollectorRegistry) -> None:
        watch(registry, "tailrace:reply_topics", "In the pool.", lambda: len(self._pool))
        watch(registry, "tailrace:reply_topics_leased", "In use.", lambda: len(self._leased))

    def lease(self, *, shared: bool) -> Position:
        if self._free and not shared:
            index = heapq.heappop(self._free)
            partition, offsets = self._pool[index]
            self._leased[partition.topic] = index
            if len(self._free) < LOW_WATER:
                self._low.set()
        else:
            partition, offsets = next(self._shared_turns), self._shared
        return Position(**partition._asdict(), offset=offsets[partition])

    def release(self, topic: str) -> None:
        if (index := self._leased.pop(topic, None)) is not None:
            heapq.heappush(self._free, index)

    async def _open(self, leases: Sequence[int | str], tasks: asyncio.TaskGroup) -> Offsets:
        specs = self._topics.for_replies(self._gateway_id, leases)
        found = await self._topics.ensure(specs)
        partitions = [
            Partition(spec.name, index)
            for spec in specs
            for index in range(found[spec.name].partitions if SHARED in leases else 1)
        ]
        spans = await reader.bounds(self._connection, partitions)
        offsets = {partition: span.stop for partition, span in spans.items()}
        tasks.create_task(reader.follow(self._connection, offsets, self._accept))
        return offsets
