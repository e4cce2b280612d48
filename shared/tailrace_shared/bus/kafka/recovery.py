"""Finds out how far the earlier owners of a request came."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tailrace_shared.bus.kafka.outbox import Log
from tailrace_shared.bus.kafka.reader import messages
from tailrace_shared.bus.kafka.records import Partition, Record
from tailrace_shared.events import HistoryFold
from tailrace_shared.v1.events_pb2 import EventBatch


@dataclass(slots=True)
class Search:
    """A request's stretch of its reply partition, up to and with the new owner's fence."""

    partition: Partition
    span: range
    found: HistoryFold = field(default_factory=HistoryFold)
    expired: bool = False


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
    for each in searches.values():
        each.expired = oldest[each.partition] > each.span.start
    return True
