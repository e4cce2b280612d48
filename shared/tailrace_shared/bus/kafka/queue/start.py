"""Gives a new consumer group its first offsets, if it is not to read a topic from its start."""

import contextlib
from datetime import datetime
from typing import Any, Literal

from aiokafka import TopicPartition, errors

from tailrace_shared.bus.kafka.client.connection import Connection

LaterStart = Literal["latest"] | datetime
Start = Literal["earliest"] | LaterStart


async def start_offsets(
    consumer: Any, partitions: list[TopicPartition], start: LaterStart
) -> dict[TopicPartition, int]:
    offsets: dict[TopicPartition, int] = await consumer.end_offsets(partitions)
    if isinstance(start, datetime):
        since_ms = max(0, round(start.timestamp() * 1000))
        found = await consumer.offsets_for_times(dict.fromkeys(partitions, since_ms))
        offsets |= {each: first.offset for each, first in found.items() if first}
    return offsets


async def commit_start(
    connection: Connection, *, topic: str, num_partitions: int, group: str, start: LaterStart
) -> None:
    """Commit for all partitions at once, so that one which is added later is read whole."""
    partitions = [TopicPartition(topic, index) for index in range(num_partitions)]
    async with connection.consumer(group_id=group, isolation_level="read_committed") as consumer:
        consumer.assign(partitions)
        for each in partitions:
            if await consumer.committed(each) is not None:
                return
        offsets = await start_offsets(consumer, partitions, start)
        # Kafka refuses this if the group has a member, and that member has then done it already.
        with contextlib.suppress(errors.CommitFailedError):
            await consumer.commit(offsets)
