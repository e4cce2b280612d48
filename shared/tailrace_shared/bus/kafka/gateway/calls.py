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
from tailrace_shared.bus.kafka.records import Record
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.events import error_event
from tailrace_shared.v1.events_pb2 import Event, Request

CHECK_INTERVAL_SECONDS = 0.5
CHECK_TIMEOUT_SECONDS = 2
MIN_AGE_TO_CHECK_SECONDS = 2  # most calls end sooner, and are not worth a request to the broker
HIGHEST_EPOCH = 2**64 - 1  # no reader drops an event of this epoch as outdated


@dataclass(slots=True, eq=False)
class OpenCall:
    requests: Sequence[Request]
    sink: Sink
    topic: str  # where its requests are stored
    # Two counts from before the requests were sent. If either rises, records may have been lost.
    request_topic_deletions: int = 0
    reply_topic_gaps: int = 0
    sent_at: float = field(default_factory=time.monotonic)
    # The offset of the call's first request in each partition. Empty until they are stored.
    first_offsets: dict[int, int] = field(default_factory=dict)


class OpenCalls:
    def __init__(self, connection: Connection, watch: TopicWatch, replies: ReplyPool) -> None:
        self._connection = connection
        self._watch = watch
        self._replies = replies
        self._calls: set[OpenCall] = set()
        self._call_by_request_id: dict[bytes, OpenCall] = {}

    def add(self, topic: str, requests: Sequence[Request], sink: Sink) -> OpenCall:
        call = OpenCall(requests, sink, topic)
        self._calls.add(call)
        self._call_by_request_id.update((request.id, call) for request in requests)
        return call

    async def assign_reply_topic(self, call: OpenCall) -> None:
        """Give a call its reply topic. Waits while a topic that it needs is being recreated."""
        shared = call.requests[0].is_job
        while call in self._calls:
            has_topic = call.topic in self._watch.present
            reply = self._replies.lease(shared=shared) if has_topic else None
            if reply is not None:
                call.request_topic_deletions = self._watch.deletions[call.topic]
                call.reply_topic_gaps = self._replies.gaps(reply.topic)
                for request in call.requests:
                    request.reply.CopyFrom(reply)
                return
            await asyncio.sleep(RETRY_SECONDS)
        raise UnavailableError("the call ended before Kafka could take it")

    def was_topic_replaced(self, call: OpenCall) -> bool:
        """Whether the topic for a call's requests was deleted and created again since it began."""
        return self._was_topic_deleted(call) and call.topic in self._watch.present

    def remove(self, requests: Sequence[Request]) -> bool:
        """Forget a call and free its reply topic. Return False if it was not open."""
        call = self._call_by_request_id.get(requests[0].id)
        if call is None:
            return False
        self._calls.remove(call)
        self._replies.release(call.requests[0].reply.topic)
        for request in call.requests:
            del self._call_by_request_id[request.id]
        return True

    def note_copy(self, copy: Request, record: Record) -> None:
        call = self._call_by_request_id.get(copy.id)
        if call:
            call.first_offsets.setdefault(record.partition, record.offset)

    def deliver(self, event: Event) -> None:
        call = self._call_by_request_id.get(event.request_id)
        if call:
            call.sink(event)

    async def run(self) -> None:
        """Send an error event with the status 410 to each call whose records Kafka loses."""
        await self._connection.keep_trying(self._check_forever)

    async def _check_forever(self) -> None:
        async with self._connection.consumer() as consumer:
            while True:
                await asyncio.sleep(CHECK_INTERVAL_SECONDS)
                self._fail(call for call in self._stored() if self._topic_lost_records(call))
                cutoff = time.monotonic() - MIN_AGE_TO_CHECK_SECONDS
                old_calls = [call for call in self._stored() if call.sent_at < cutoff]
                with contextlib.suppress(TimeoutError):  # the next check asks again
                    async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
                        self._fail(await self._find_truncated(consumer, old_calls))

    def _stored(self) -> list[OpenCall]:
        return [call for call in self._calls if call.first_offsets]

    async def _find_truncated(self, consumer: Any, calls: list[OpenCall]) -> list[OpenCall]:
        """The calls with a request whose offset is now below the start of its partition."""
        partitions = {
            TopicPartition(call.topic, partition)
            for call in calls
            if call.topic in self._watch.present
            for partition in call.first_offsets
        }
        starts = await consumer.beginning_offsets(list(partitions))

        def is_truncated(call: OpenCall) -> bool:
            return any(
                offset < starts.get(TopicPartition(call.topic, partition), 0)
                for partition, offset in call.first_offsets.items()
            )

        return [call for call in calls if is_truncated(call)]

    def _topic_lost_records(self, call: OpenCall) -> bool:
        gaps = self._replies.gaps(call.requests[0].reply.topic)
        return gaps != call.reply_topic_gaps or self._was_topic_deleted(call)

    def _was_topic_deleted(self, call: OpenCall) -> bool:
        return self._watch.deletions[call.topic] != call.request_topic_deletions

    def _fail(self, calls: Iterable[OpenCall]) -> None:
        lost = RequestError("Kafka lost the records of this request", status=HTTPStatus.GONE)
        for call in calls:
            for request in call.requests:
                event = error_event(request.id, lost)
                event.epoch = HIGHEST_EPOCH
                self.deliver(event)
