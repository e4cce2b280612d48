"""Finds out how far the earlier owners of a request came."""

from collections.abc import Mapping
from dataclasses import dataclass

from tailrace_shared.bus.kafka.client.reader import messages
from tailrace_shared.bus.kafka.engine.outbox import Log
from tailrace_shared.bus.kafka.records import Partition, Record
from tailrace_shared.events import HistoryFold
from tailrace_shared.v1.events_pb2 import EventBatch, Position


@dataclass(slots=True)
class Search:
    """A request's stretch of its reply partition, up to and with the new owner's fence."""

    reply: Position
    span: range
    found: HistoryFold
    expired: bool = False  # Kafka no longer has all of the stretch

    @property
    def partition(self) -> Partition:
        return Partition(self.reply.topic, self.reply.partition)


async def search(log: Log, searches: Mapping[bytes, Search]) -> bool:
    """Fill in every search in one pass over the log. False if the log could not be read."""
    spans: dict[Partition, range] = {}
    for each in searches.values():
        other = spans.get(each.partition, each.span)
        start, stop = min(each.span.start, other.start), max(each.span.stop, other.stop)
        spans[each.partition] = range(start, stop)
    oldest: dict[Partition, int] = {}

    def accept(record: Record) -> None:
        partition = Partition(record.topic, record.partition)
        oldest.setdefault(partition, record.offset)
        for batch in messages(EventBatch, record):
            for event in batch.events:
                if each := searches.get(event.request_id):
                    each.found.accept(event)

    if not await log.read(spans, accept):
        return False
    ids = await log.topic_ids({partition.topic for partition in spans})
    for each in searches.values():
        was_deleted = each.reply.topic_id not in (b"", ids.get(each.reply.topic))
        each.expired = was_deleted or oldest[each.partition] > each.span.start
    return True
