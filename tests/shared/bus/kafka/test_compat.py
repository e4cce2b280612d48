"""Each of aiokafka's internals that `compat` uses is there, and does what it expects."""

import asyncio
import contextlib

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.consumer import fetcher

from ops.kafka.cluster import HOST, free_ports
from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import stop
from tests.support import kafka


@pytest.fixture
async def topic(broker, prefix):
    await kafka.create_topic(broker, prefix, partitions=2)
    return prefix


@contextlib.asynccontextmanager
async def joined(broker, topic):
    """The only consumer in a group that is named like the topic."""
    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=broker,
        group_id=topic,
        enable_auto_commit=False,
        partition_assignment_strategy=[compat.new_sticky_assignor()],
    ) as consumer:
        assert len(consumer.assignment()) == 2
        yield consumer


async def test_a_failed_connection_raises_its_cause(broker):
    host, _, port = broker.rpartition(":")
    await compat.try_to_connect(host, int(port), security={})
    with pytest.raises(ConnectionRefusedError):
        await compat.try_to_connect(HOST, free_ports(1)[0], security={})


@pytest.mark.parametrize("is_started", [True, False])
@pytest.mark.parametrize("kind", ["consumer", "producer"])
async def test_a_forced_close_ends_the_tasks_that_use_the_network(broker, topic, kind, is_started):
    before = asyncio.all_tasks()
    if kind == "consumer":
        client = AIOKafkaConsumer(bootstrap_servers=broker)
    else:
        client = kafka.producer(broker)
    if is_started:
        await client.start()
    started = asyncio.all_tasks() - before
    await compat.force_close(client)
    left = [task.get_coro().__qualname__ for task in started if not task.done()]
    await stop(client)
    assert bool(started) == is_started
    assert set(left) <= {"NoGroupCoordinator._reset_committed_routine"}  # `stop` ends this first


async def test_a_producer_sees_new_partitions_after_a_refresh(broker, topic):
    async with kafka.producer(broker) as producer, asyncio.timeout(20):
        assert await producer.partitions_for(topic) == {0, 1}
        await kafka.grow_topic(broker, topic, partitions=3)
        while await producer.partitions_for(topic) != {0, 1, 2}:
            await compat.refresh_metadata(producer)


def test_each_assignor_has_its_own_generation():
    told = compat.new_sticky_assignor()
    other = compat.new_sticky_assignor()
    compat.tell_assignor_the_generation(told, 7)
    assert told.generation == 7
    assert other.generation == -1


async def test_a_commit_succeeds_only_in_the_current_generation(broker, topic):
    async with joined(broker, topic) as consumer, kafka.admin(broker) as admin:
        generation = compat.group_generation(consumer)
        assert generation >= 1
        where = {"group": topic, "topic": topic}
        await compat.commit_in_generation(
            consumer, **where, generation=generation, commits={1: (5, "current")}
        )
        with pytest.raises(errors.IllegalGenerationError):
            await compat.commit_in_generation(
                consumer, **where, generation=generation - 1, commits={1: (9, "outdated")}
            )
        committed = await admin.list_consumer_group_offsets(topic)
    assert committed == {TopicPartition(topic, 1): (5, "current")}


async def test_a_recreated_topic_has_a_new_id(broker, topic):
    async with kafka.admin(broker) as admin:
        found = await compat.describe_topics(admin, [topic, f"{topic}-missing"])
        assert list(found) == [topic]
        first = found[topic]
        assert (first.partitions, first.replicas, len(first.id)) == (2, 1, 16)
        assert (await compat.describe_topics(admin, None))[topic] == first
        await kafka.delete_topics(broker, topic)
        await kafka.create_topic(broker, topic)
        assert (await compat.describe_topics(admin, [topic]))[topic].id != first.id


async def test_the_coordinator_describes_a_topic_as_the_admin_client_does(broker, topic):
    async with joined(broker, topic) as consumer, kafka.admin(broker) as admin:
        found = await compat.describe_topics(admin, [topic])
        assert await compat.describe_topic_at_coordinator(consumer, topic) == found[topic]
        assert await compat.describe_topic_at_coordinator(consumer, f"{topic}-missing") is None


async def test_a_header_name_that_is_not_utf8_is_read_once_tolerated(broker, topic, monkeypatch):
    monkeypatch.setattr(fetcher, "MemoryRecords", fetcher.MemoryRecords)  # restores it afterwards
    records = [(b"value", [(kafka.InvalidHeaderName(), b"1")])]
    await kafka.send_unchecked(broker, topic, records, partition=0)
    with pytest.raises(UnicodeDecodeError):
        await kafka.read(broker, topic, 1)
    compat.tolerate_invalid_header_names()
    [record] = await kafka.read(broker, topic, 1)
    assert record.value == b"value"
    assert list(record.headers) == [("\N{REPLACEMENT CHARACTER}", b"1")]
