"""A consumer group's generations."""

from collections.abc import Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, errors
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.protocol.commit import OffsetCommitRequest

USE_BROKERS_RETENTION = -1


def new_sticky_assignor() -> Any:
    """A sticky assignor for one consumer. It is a new class, since it keeps its state there."""
    return type("Assignor", (StickyPartitionAssignor,), {})


def tell_assignor_the_generation(assignor: Any, generation: int) -> None:
    """aiokafka never does this, so its assignor could prefer a zombie's outdated assignment."""
    assignor.on_generation_assignment(generation)


def group_generation(consumer: AIOKafkaConsumer) -> int:
    """The number that Kafka raises at each rebalance of the consumer's group."""
    return int(consumer._coordinator.generation)


async def commit_in_generation(
    consumer: AIOKafkaConsumer,
    *,
    group: str,
    generation: int,
    topic: str,
    commits: Mapping[int, tuple[int, str]],
) -> None:
    """Try once to commit an offset and its metadata for each partition, or raise a KafkaError.

    The consumer's own `commit` retries in whichever generation is current by then. It could thus
    commit to a partition that another consumer has owned in between.
    """
    coordinator = consumer._coordinator
    partitions = [(partition, *commit) for partition, commit in commits.items()]
    request = OffsetCommitRequest(
        group, generation, coordinator.member_id, USE_BROKERS_RETENTION, [(topic, partitions)]
    )
    response = await coordinator._send_req(request)
    [(_, outcomes)] = response.topics
    code = max((code for _, code in outcomes), key=abs)  # 0 is success, and errors start at -1
    if code:
        raise errors.for_code(code)
