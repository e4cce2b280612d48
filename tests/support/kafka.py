"""A real broker, and plain clients that share no code with the bus."""

import asyncio
import contextlib
import os
import time

import docker
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from ops.kafka.cluster import HOST, PROPERTIES, Cluster, free_ports

IMAGE = "apache/kafka:4.1.0"
TO_THE_END = RecordsToDelete(before_offset=-1)


def docker_answers():
    try:
        with contextlib.closing(docker.from_env(timeout=3)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


def container(port):
    properties = {
        **PROPERTIES,
        "node.id": 0,
        "controller.quorum.voters": "0@localhost:9093",
        "listeners": f"PLAINTEXT://:{port},CONTROLLER://:9093",
        "advertised.listeners": f"PLAINTEXT://{HOST}:{port}",
        "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT",
        "offsets.topic.replication.factor": 1,
        "transaction.state.log.replication.factor": 1,
    }
    box = DockerContainer(IMAGE).with_bind_ports(port, (HOST, port))
    for name, value in properties.items():
        box.with_env(f"KAFKA_{name.upper().replace('.', '_')}", str(value))
    return box.waiting_for(LogMessageWaitStrategy("Kafka Server started"))


@contextlib.contextmanager
def broker(folder):
    address = os.environ.get("TEST_KAFKA")  # a running broker saves its start-up time
    if address:
        yield address
        return
    [port] = free_ports(1)
    with container(port) if docker_answers() else Cluster(folder, [port]):
        yield f"{HOST}:{port}"


@contextlib.asynccontextmanager
async def admin(address):
    client = AIOKafkaAdminClient(bootstrap_servers=address)
    await client.start()
    try:
        yield client
    finally:
        await client.close()


async def create_topic(address, name, partitions=1, replicas=1, **config):
    config = {key.replace("_", "."): str(value) for key, value in config.items()}
    async with admin(address) as client:
        await client.create_topics([NewTopic(name, partitions, replicas, topic_configs=config)])
        while name not in await client.list_topics():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def topics(address, prefix):
    async with admin(address) as client:
        return sorted(name for name in await client.list_topics() if name.startswith(prefix))


async def delete_topics(address, *names):
    """Services create a topic again after 2 s, so a busy caller may never see that it is gone."""
    async with admin(address) as client:
        await client.delete_topics(list(names))
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and set(names) & set(await client.list_topics()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def grow_topic(address, name, partitions):
    async with admin(address) as client:
        await client.create_partitions({name: NewPartitions(partitions)})


async def truncate_topic(address, name):
    """Delete every record of a topic."""
    async with admin(address) as client:
        [described] = await client.describe_topics([name])
        for each in described["partitions"]:
            await client.delete_records({TopicPartition(name, each["partition"]): TO_THE_END})


def producer(address, **options):
    return AIOKafkaProducer(bootstrap_servers=address, max_request_size=16 << 20, **options)


class InvalidHeaderName(str):
    """A header name whose bytes are not UTF-8. Only `send_unchecked` can send it."""

    def encode(self, *_):
        return b"\xff"


async def send_unchecked(address, topic, records, partition):
    """Send (value, headers) pairs in one batch, with the pure Python encoder."""
    batch = BatchBuilder(batch_size=2**20, compression_type=0)
    batch._builder = _DefaultRecordBatchBuilderPy(
        magic=2,
        compression_type=0,
        is_transactional=0,
        producer_id=-1,
        producer_epoch=-1,
        base_sequence=0,
        batch_size=2**20,
    )
    for value, headers in records:
        batch.append(key=None, value=value, timestamp=None, headers=headers)
    async with producer(address) as client:
        stored = await client.send_batch(batch, topic, partition=partition)
        await stored


async def send(address, topic, *records):
    """Each record is a value, or a dict of arguments for the producer's `send`."""
    async with producer(address) as client:
        for record in records:
            await client.send(topic, **(record if isinstance(record, dict) else {"value": record}))


async def partitions_of(client, topic):
    [described] = await client.describe_topics([topic])
    return [TopicPartition(topic, each["partition"]) for each in described["partitions"]]


def committed_reader(address):
    return AIOKafkaConsumer(
        bootstrap_servers=address,
        auto_offset_reset="earliest",
        fetch_max_wait_ms=50,
        isolation_level="read_committed",
    )


async def lag(address, group, topic):
    """How many of a topic's records the group has not committed as done."""
    async with admin(address) as client:
        partitions = await partitions_of(client, topic)
        commits = await client.list_consumer_group_offsets(group)
    async with AIOKafkaConsumer(bootstrap_servers=address) as consumer:
        ends = await consumer.end_offsets(partitions)
    total = 0
    for partition, end in ends.items():
        offset, metadata = commits.get(partition, (0, ""))
        open_offsets = [gap for gap in metadata.partition(":")[2].split(",") if gap]
        total += end - max(offset, 0) + len(open_offsets)
    return total


async def read_all(address, topic):
    """Every committed record that the topic holds now."""
    async with admin(address) as client:
        partitions = await partitions_of(client, topic)
    records = []
    async with committed_reader(address) as consumer:
        consumer.assign(partitions)
        for partition, end in (await consumer.end_offsets(partitions)).items():
            while await consumer.position(partition) < end:
                for fetched in (await consumer.getmany(timeout_ms=200)).values():
                    records += fetched
    return records


async def read(address, topic, enough, seconds=60):
    """Read a topic from its start until there are `enough` records: a count, or a predicate."""
    done = enough if callable(enough) else lambda records: len(records) >= enough
    records = []
    deadline = time.monotonic() + seconds
    async with admin(address) as client:
        while topic not in await client.list_topics():
            assert time.monotonic() < deadline, f"{topic} does not exist"
            await asyncio.sleep(0.1)
        partitions = await partitions_of(client, topic)
    async with committed_reader(address) as consumer:
        consumer.assign(partitions)
        while not done(records):
            assert time.monotonic() < deadline, f"{topic} has only {len(records)} records"
            for fetched in (await consumer.getmany(timeout_ms=200)).values():
                records += fetched
    return records
