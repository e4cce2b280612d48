"""A gateway's reply topics, which are created and read before any call needs them.

A call leases a topic from the pool for as long as it is open. Jobs, and calls that find no topic
free, use the gateway's one shared topic. The pool grows by a *shard* at a time, which is a group of
topics that one consumer reads.
"""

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

SHARD_SIZE = 32  # small, since every fetch lists all of a consumer's partitions, even idle ones
MIN_FREE_TOPICS = 8  # the pool grows when fewer are free
GROWTH_RETRY_SECONDS = 30


class ReplyPool:
    def __init__(
        self,
        connection: Connection,
        watch: TopicWatch,
        gateway_id: str,
        max_size: int,
        accept: Callable[[Record], None],
    ) -> None:
        self.ready = asyncio.Event()
        self.shared_topic = connection.names.replies(gateway_id, SHARED)
        self._connection = connection
        self._watch = watch
        self._accept = accept
        self._gateway_id = gateway_id
        self._max_size = max_size
        self._pool: list[Partition] = []
        self._followers: dict[str, Follower] = {}
        self._round_robin = itertools.count()
        # A heap of indices in the pool. The lowest are leased first, so the later shards stay idle.
        self._free: list[int] = []
        self._leased: dict[str, int] = {}  # from a topic's name to its index in the pool
        self._running_low = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            self._shared = await self._connection.keep_trying(lambda: self._open([SHARED], tasks))
            while len(self._pool) < self._max_size:
                first = len(self._pool)
                shard = range(first, min(first + SHARD_SIZE, self._max_size))
                try:
                    self._pool += await self._open(shard, tasks)
                except TRANSIENT as error:
                    await self._connection.report(error)
                    self.ready.set()  # calls can use the shared topic meanwhile
                    await asyncio.sleep(GROWTH_RETRY_SECONDS)
                    continue
                self._free += shard
                self.ready.set()
                self._running_low.clear()
                if len(self._free) >= MIN_FREE_TOPICS:
                    await self._running_low.wait()
            self.ready.set()

    def publish(self, registry: CollectorRegistry) -> None:
        metrics.watch(
            registry, "tailrace:reply_topics", "Reply topics in the pool.", lambda: len(self._pool)
        )
        metrics.watch(
            registry,
            "tailrace:reply_topics_leased",
            "Reply topics that calls are using.",
            lambda: len(self._leased),
        )

    def lease(self, *, shared: bool) -> Position | None:
        """Choose where a call's events should go. None while no suitable topic exists."""
        if self._free and not shared and self._is_readable(self._pool[self._free[0]]):
            index = heapq.heappop(self._free)
            partition = self._pool[index]
            self._leased[partition.topic] = index
            if len(self._free) < MIN_FREE_TOPICS:
                self._running_low.set()
        else:
            readable = [each for each in self._shared if self._is_readable(each)]
            if not readable:
                return None
            partition = readable[next(self._round_robin) % len(readable)]
        return Position(
            topic=partition.topic,
            partition=partition.partition,
            offset=self._followers[partition.topic].offsets[partition],
            topic_id=self._watch.present[partition.topic].id,
        )

    def gaps(self, topic: str) -> int:
        """How often events on this topic may have been missed."""
        return self._followers[topic].gaps[topic]

    def release(self, topic: str) -> None:
        if topic in self._leased:
            heapq.heappush(self._free, self._leased.pop(topic))

    def _is_readable(self, partition: Partition) -> bool:
        return self._followers[partition.topic].exists(partition)

    async def _open(
        self, suffixes: Sequence[int | str], tasks: asyncio.TaskGroup
    ) -> list[Partition]:
        """Create reply topics, and start a consumer that reads them from their ends."""
        specs = self._watch.topics.for_replies(self._gateway_id, suffixes)
        await self._watch.keep(specs)
        partitions: list[Partition] = []
        for spec in specs:
            is_shared = spec.name == self.shared_topic
            num_partitions = self._watch.present[spec.name].partitions if is_shared else 1
            partitions += [Partition(spec.name, index) for index in range(num_partitions)]
        spans = await reader.fetch_spans(self._connection, partitions)
        offsets = {partition: span.stop for partition, span in spans.items()}
        follower = Follower(self._connection, self._watch, offsets, self._accept)
        self._followers.update((spec.name, follower) for spec in specs)
        tasks.create_task(follower.run())
        return partitions
