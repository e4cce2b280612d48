"""A gateway's open calls: where their events go, and whether Kafka still has their records."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from aiokafka import TopicPartition

from tailrace_shared.bus.interface import Sink
from tailrace_shared.bus.kafka.client.connection import RETRY_SECONDS, Connection
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.gateway.reply_pool import ReplyPool
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.events import error_event
from tailrace_shared.v1.events_pb2 import Event, Request

CHECK_SECONDS = 0.5
LONG_SECONDS = 2  # only for calls that last this long is it worth asking where their logs begin
LAST_EPOCH = 2**64 - 1


@dataclass(slots=True, eq=False)
class OpenCall:
    requests: Sequence[Request]
    sink: Sink
    topic: str  # of its requests
    deletions: int = 0  # of that topic, before they were sent
    gaps: int = 0  # in its reply topic, by then
    sent_at: float = field(default_factory=time.monotonic)
    # Once they are stored, the offset of the first request in each partition.
    offsets: dict[int, int] = field(default_factory=dict)


class OpenCalls:
    def __init__(self, connection: Connection, watch: TopicWatch, replies: ReplyPool) -> None:
        self._connection = connection
        self._watch = watch
        self._replies = replies
        self._calls: set[OpenCall] = set()
        self._call_of: dict[bytes, OpenCall] = {}

    def add(self, topic: str, requests: Sequence[Request], sink: Sink) -> OpenCall:
        call = OpenCall(requests, sink, topic)
        self._calls.add(call)
        self._call_of.update((request.id, call) for request in requests)
        return call

    async def address(self, call: OpenCall) -> None:
        """Give a call its reply topic. Waits while a topic that it needs is being made again."""
        shared = call.requests[0].is_job
        while call in self._calls:
            if call.topic in self._watch.present and (reply := self._replies.lease(shared=shared)):
                call.deletions = self._watch.deletions[call.topic]
                call.gaps = self._replies.gaps(reply.topic)
                for request in call.requests:
                    request.reply.CopyFrom(reply)
                return
            await asyncio.sleep(RETRY_SECONDS)
        raise UnavailableError("the call ended before Kafka could take it")

    def remove(self, requests: Sequence[Request]) -> bool:
        if not (call := self._call_of.get(requests[0].id)):
            return False
        self._calls.remove(call)
        self._replies.release(call.requests[0].reply.topic)
        for request in call.requests:
            del self._call_of[request.id]
        return True

    def deliver(self, event: Event) -> None:
        if call := self._call_of.get(event.request_id):
            call.sink(event)

    async def run(self) -> None:
        await self._connection.keep_trying(self._check)

    async def _check(self) -> None:
        async with self._connection.consumer() as consumer:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                self._fail(filter(self._lost_a_topic, self._stored()))
                long_ago = time.monotonic() - LONG_SECONDS
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LONG_SECONDS):
                        calls = [call for call in self._stored() if call.sent_at < long_ago]
                        self._fail(await self._find_cut(consumer, calls))

    def _stored(self) -> list[OpenCall]:
        return [call for call in self._calls if call.offsets]

    async def _find_cut(self, consumer: Any, calls: list[OpenCall]) -> list[OpenCall]:
        """The calls with a request that lies before the start of its log."""
        places = {
            TopicPartition(call.topic, partition)
            for call in calls
            if call.topic in self._watch.present
            for partition in call.offsets
        }
        starts = await consumer.beginning_offsets(list(places))
        return [
            call
            for call in calls
            if any(at < starts.get((call.topic, each), 0) for each, at in call.offsets.items())
        ]

    def _lost_a_topic(self, call: OpenCall) -> bool:
        gaps = self._replies.gaps(call.requests[0].reply.topic)
        return (gaps, self._watch.deletions[call.topic]) != (call.gaps, call.deletions)

    def _fail(self, calls: Iterable[OpenCall]) -> None:
        lost = RequestError("Kafka lost the records of this request", status=HTTPStatus.GONE)
        for call in calls:
            for request in call.requests:
                event = error_event(request.id, lost)
                event.epoch = LAST_EPOCH
                self.deliver(event)
