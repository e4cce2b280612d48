"""Reads a reply topic to find out how far the earlier owners of a request got."""

from collections.abc import Mapping
from dataclasses import dataclass

from tailrace_shared.bus.kafka.client.reader import messages
from tailrace_shared.bus.kafka.engine.outbox import ReplyLog
from tailrace_shared.bus.kafka.records import Partition, Record
from tailrace_shared.events import HistoryFold
from tailrace_shared.v1.events_pb2 import EventBatch, Position


@dataclass(slots=True)
class Recovery:
    """Where one request's events are and, after `read_histories`, what they say."""

    reply: Position
    span: range  # from the request's first possible event to the new owner's fence, inclusive
    found: HistoryFold
    is_incomplete: bool = False  # whether Kafka has deleted some of the span

    @property
    def partition(self) -> Partition:
        return Partition(self.reply.topic, self.reply.partition)


async def read_histories(log: ReplyLog, recoveries: Mapping[bytes, Recovery]) -> bool:
    """Fill in the recoveries, which are keyed by request id, in one pass over the log.

    Returns False if the log could not be read. The recoveries must then be thrown away.
    """
    spans: dict[Partition, range] = {}
    for recovery in recoveries.values():
        so_far = spans.get(recovery.partition, recovery.span)
        start = min(recovery.span.start, so_far.start)
        stop = max(recovery.span.stop, so_far.stop)
        spans[recovery.partition] = range(start, stop)
    first_offsets: dict[Partition, int] = {}

    def accept(record: Record) -> None:
        first_offsets.setdefault(Partition(record.topic, record.partition), record.offset)
        for batch in messages(EventBatch, record):
            for event in batch.events:
                recovery = recoveries.get(event.request_id)
                if recovery:
                    recovery.found.accept(event)

    if not await log.read(spans, accept):
        return False
    topic_ids = await log.topic_ids({partition.topic for partition in spans})
    for recovery in recoveries.values():
        was_deleted = recovery.reply.topic_id not in (b"", topic_ids.get(recovery.reply.topic))
        recovery.is_incomplete = (
            was_deleted or first_offsets[recovery.partition] > recovery.span.start
        )
    return True
