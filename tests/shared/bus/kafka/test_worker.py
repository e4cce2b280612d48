"""A topic's worker on a real broker, at least once and exactly once."""

import asyncio
import contextlib
from collections import Counter
from datetime import UTC, datetime

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition

from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.queue.start import commit_start
from tailrace_shared.bus.kafka.queue.worker import TopicWorker
from tailrace_shared.bus.kafka.records import Output
from tailrace_shared.bus.kafka.settings import KafkaSettings
from tailrace_shared.settings import LifetimeSettings
from tests.support import kafka
from tests.support.streams import until

both_modes = pytest.mark.parametrize("exactly_once", [False, True])


class Copier:
    """Copies one topic to another, and sends what is refused to a third."""

    def __init__(self, broker, prefix):
        self.broker = broker
        self.source = f"{prefix}-in"
        self.target = f"{prefix}-out"
        self.refused = f"{prefix}-refused"
        self.connection = Connection(KafkaSettings(broker, prefix, kafka_session_timeout=2))
        self.before_output = lambda record: asyncio.sleep(0)

    async def create(self, *records, **config):
        await kafka.create_topic(self.broker, self.source, retention_ms=-1)
        await kafka.create_topic(self.broker, self.target, **config)
        await kafka.create_topic(self.broker, self.refused)
        await kafka.send(self.broker, self.source, *records)

    async def copy(self, item):
        record = item.record
        await self.before_output(record)
        refusal = Output(topic=self.refused, value=record.value[:10])
        return Output(
            topic=self.target, key=record.key, value=record.value, instead=lambda _: refusal
        )

    @contextlib.asynccontextmanager
    async def running(self, exactly_once, **options):
        topics = Topics(self.connection, LifetimeSettings())
        writer = Writer(self.connection, TopicWatch(self.connection, topics))
        options |= {"topic": self.source, "group": self.source, "exactly_once": exactly_once}
        worker = TopicWorker(self.connection, topics, writer, self.copy, max_open=16, **options)
        async with contextlib.aclosing(writer), asyncio.TaskGroup() as tasks:
            task = tasks.create_task(worker.run())
            yield worker
            task.cancel()

    async def values(self, topic, count):
        await kafka.read(self.broker, topic, count)
        return [each.value for each in await kafka.read_all(self.broker, topic)]


@pytest.fixture
def copier(broker, prefix):
    return Copier(broker, prefix)


def numbers(count):
    return [b"%d" % index for index in range(count)]


@both_modes
async def test_a_refused_output_is_replaced_and_its_neighbours_are_not(copier, exactly_once):
    good = [{"key": b"k", "value": value} for value in numbers(6)]
    oversize = {"key": b"k", "value": b"large" * 1000}
    await copier.create(
        *good[:3], b"keyless", oversize, *good[3:], cleanup_policy="compact", max_message_bytes=2000
    )
    async with copier.running(exactly_once):
        assert sorted(await copier.values(copier.refused, 2)) == [b"keyless", b"largelarge"]
        assert sorted(await copier.values(copier.target, 6)) == numbers(6)


@both_modes
async def test_a_lane_keeps_its_order_and_holds_up_no_other(copier, exactly_once):
    await copier.create(*({"key": b"%d" % (int(each) % 2), "value": each} for each in numbers(6)))
    first_may_end = asyncio.Event()

    async def delay(record):
        await (first_may_end.wait() if record.offset == 0 else asyncio.sleep(0.02 / record.offset))

    copier.before_output = delay
    async with copier.running(exactly_once, lane_of=lambda record: record.key):
        assert await copier.values(copier.target, 3) == [b"1", b"3", b"5"]
        first_may_end.set()
        assert (await copier.values(copier.target, 6))[3:] == [b"0", b"2", b"4"]


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_transaction_with_no_answer_is_made_again_only_if_it_was_lost(
    copier, monkeypatch, is_stored
):
    commit = AIOKafkaProducer.commit_transaction
    calls = Counter()

    async def lose_an_answer(producer):
        calls["all"] += 1
        if calls["all"] != 2 or is_stored:
            await commit(producer)
        if calls["all"] == 2:
            raise TimeoutError

    monkeypatch.setattr(AIOKafkaProducer, "commit_transaction", lose_an_answer)
    await copier.create(*numbers(300))
    async with copier.running(exactly_once=True):
        await kafka.read(
            copier.broker, copier.target, lambda got: len({e.value for e in got}) == 300
        )
    assert Counter(await copier.values(copier.target, 300)) == Counter(numbers(300))
    assert calls["all"] > 2


async def test_a_zombie_stores_nothing_that_the_new_owner_has_stored(copier):
    """The zombie stays in the group all along, so only its transactional id can fence it."""
    await copier.create(*numbers(10))
    may_end = asyncio.Event()
    copier.before_output = lambda record: may_end.wait()
    group = copier.source
    async with copier.running(exactly_once=True) as zombie:
        await until(lambda: zombie.num_open == 10)
        await asyncio.sleep(0.5)
        owner = kafka.producer(copier.broker, transactional_id=f"{group}.0")
        async with owner, owner.transaction():
            for value in numbers(4):
                await owner.send(copier.target, value)
            await owner.send_offsets_to_transaction({TopicPartition(copier.source, 0): 4}, group)
        may_end.set()
        assert sorted(await copier.values(copier.target, 10)) == numbers(10)


async def test_records_that_were_read_outlive_the_deletion_of_their_topic(copier):
    await copier.create(*numbers(5))
    may_end = asyncio.Event()
    copier.before_output = lambda record: may_end.wait()
    async with copier.running(exactly_once=True) as worker:
        await until(lambda: worker.num_open == 5)
        await kafka.delete_topics(copier.broker, copier.source)
        may_end.set()
        await kafka.create_topic(copier.broker, copier.source)
        await kafka.send(copier.broker, copier.source, b"new")
        assert sorted(await copier.values(copier.target, 6)) == [*numbers(5), b"new"]


async def test_the_markers_of_transactions_are_no_backlog(copier):
    await copier.create()
    async with kafka.producer(copier.broker, transactional_id=copier.target) as producer:
        for value in numbers(2):
            async with producer.transaction():
                await producer.send(copier.source, value)
    async with copier.running(exactly_once=False) as worker:
        await copier.values(copier.target, 2)
        await asyncio.sleep(1.5)  # The partitions' ends are read once a second.
        await until(lambda: worker.backlog == 0)


@pytest.mark.parametrize(("start", "lag"), [("latest", 0), (datetime.fromtimestamp(2, UTC), 2)])
async def test_the_start_applies_only_to_a_group_with_no_commit(copier, start, lag):
    await copier.create(*({"value": b"a", "timestamp_ms": 1000 * i} for i in (1, 2, 3)))
    options = {"topic": copier.source, "num_partitions": 1, "group": copier.source}
    await commit_start(copier.connection, **options, start=start)
    await kafka.send(copier.broker, copier.source, b"later")
    await commit_start(copier.connection, **options, start="latest")
    assert await kafka.lag(copier.broker, copier.source, copier.source) == lag + 1
