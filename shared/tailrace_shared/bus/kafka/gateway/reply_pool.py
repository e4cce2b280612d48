"""A gateway's reply topics, created and read before any call needs them."""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry

from tailrace_shared.bus.kafka.client import reader
from tailrace_shared.bus.kafka.client.connection import TRANSIENT, Connection
from tailrace_shared.bus.kafka.client.follower import Follower
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.names import SHARED
from tailrace_shared.bus.kafka.records import Partition, Record
from tailrace_shared.telemetry import metrics
from tailrace_shared.v1.events_pb2 import Position

SHARD_SIZE = 32  # every fetch names all of a consumer's partitions, the idle ones too
LOW_WATER = 8
REGROW_SECONDS = 30


class ReplyPool:
    def __init__(
        self,
        connection: Connection,
        watch: TopicWatch,
        gateway_id: str,
        size: int,
        accept: Callable[[Record], None],
    ) -> None:
        self.ready = asyncio.Event()
        self.shared_topic = connection.names.replies(gateway_id, SHARED)
        self._connection = connection
        self._watch = watch
        self._accept = accept
        self._gateway_id = gateway_id
        self._size = size
        self._pool: list[Partition] = []
        self._followers: dict[str, Follower] = {}
        self._shared_turns = itertools.count()
        self._free: list[int] = []  # a heap: the lowest go first, so the higher shards stay idle
        self._leased: dict[str, int] = {}
        self._low = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._shared = await self._connection.keep_trying(lambda: self._open([SHARED], tasks))
            while (count := len(self._pool)) < self._size:
                try:
                    shard = range(count, min(count + SHARD_SIZE, self._size))
                    self._pool += await self._open(shard, tasks)
                except TRANSIENT as error:
                    await self._connection.report(error)
                    self.ready.set()  # the shared topic will do
                    await asyncio.sleep(REGROW_SECONDS)
                    continue
                self._free += shard
                self.ready.set()
                self._low.clear()
                if len(self._free) >= LOW_WATER:
                    await self._low.wait()
            self.ready.set()

    def publish(self, registry: CollectorRegistry) -> None:
        metrics.watch(registry, "tailrace:reply_topics", "In the pool.", lambda: len(self._pool))
        metrics.watch(
            registry, "tailrace:reply_topics_leased", "In use.", lambda: len(self._leased)
        )

    def lease(self, *, shared: bool) -> Position | None:
        """None while the topics that would do are missing."""
        if self._free and not shared and self._is_readable(self._pool[self._free[0]]):
            index = heapq.heappop(self._free)
            partition = self._pool[index]
            self._leased[partition.topic] = index
            if len(self._free) < LOW_WATER:
                self._low.set()
        elif readable := list(filter(self._is_readable, self._shared)):
            partition = readable[next(self._shared_turns) % len(readable)]
        else:
            return None
        return Position(
            **partition._asdict(),
            offset=self._followers[partition.topic].offsets[partition],
            topic_id=self._watch.present[partition.topic].id,
        )

    def gaps(self, topic: str) -> int:
        """Goes up whenever events on this topic may have been missed."""
        return self._followers[topic].gaps[topic]

    def release(self, topic: str) -> None:
        if (index := self._leased.pop(topic, None)) is not None:
            heapq.heappush(self._free, index)

    def _is_readable(self, partition: Partition) -> bool:
        return self._followers[partition.topic].exists(partition)

    async def _open(self, leases: Sequence[int | str], tasks: asyncio.TaskGroup) -> list[Partition]:
        specs = self._watch.topics.for_replies(self._gateway_id, leases)
        await self._watch.keep(specs)
        partitions = [
            Partition(spec.name, index)
            for spec in specs
            for index in range(self._watch.present[spec.name].partitions if SHARED in leases else 1)
        ]
        spans = await reader.bounds(self._connection, partitions)
        offsets = {partition: span.stop for partition, span in spans.items()}
        follower = Follower(self._connection, self._watch, offsets, self._accept)
        self._followers.update((spec.name, follower) for spec in specs)
        tasks.create_task(follower.run())
        return partitions
