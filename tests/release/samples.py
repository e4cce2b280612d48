"""Takes a deployment's records and commits out of Kafka, and puts them back in."""

import asyncio
import base64
import json
import time

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import NewTopic

from tailrace_shared.v1 import events_pb2 as pb
from tests.support import kafka

# As long as a Fleet's prefix, so that one can replace the other inside a protobuf message.
PREFIX = "tailrace0"
MESSAGES = {
    "requests": pb.Request,
    "batch": pb.Request,
    "replies": pb.EventBatch,
    "control": pb.Control,
}


def now_ms():
    return time.time_ns() // 1_000_000


def kind_of(topic):
    return topic.split(".")[1]


def message_of(record):
    """The bus message that a stored record holds, or None for a job, a result or a dead letter."""
    kind = MESSAGES.get(kind_of(record["topic"]))
    return kind and kind.FromString(value_of(record))


def value_of(record):
    return record["text"].encode() if "text" in record else base64.b64decode(record["base64"])


def in_topic(records, kind):
    return [record for record in records if kind_of(record["topic"]) == kind]


def finals(records):
    """The first whole result of each job, by its custom_id."""
    found = {}
    for record in in_topic(records, "results"):
        if dict(record["headers"])["final"] == "true":
            found.setdefault(record["key"], record)
    return found


def load(folder, name):
    return json.loads((folder / name).read_text())


async def dump(broker, prefix):
    """A deployment's topics, records and commits, as JSON data."""
    async with kafka.admin(broker) as admin:
        described = await admin.describe_topics()
        topics = {
            topic["topic"]: len(topic["partitions"])
            for topic in described
            if topic["topic"].startswith(f"{prefix}.")
        }
    return {
        "time_ms": now_ms(),
        "topics": dict(sorted(topics.items())),
        "commits": await read_commits(broker, prefix),
        "records": await read_records(broker, topics),
    }


async def read_commits(broker, prefix):
    commits = []
    async with kafka.admin(broker) as admin:
        for group, _ in sorted(await admin.list_consumer_groups()):
            if group.startswith(f"{prefix}."):
                found = await admin.list_consumer_group_offsets(group)
                commits += [
                    {"group": group, **place._asdict(), **commit._asdict()}
                    for place, commit in sorted(found.items())
                ]
    return commits


async def read_records(broker, topics):
    places = [TopicPartition(topic, i) for topic, count in topics.items() for i in range(count)]
    records = []
    async with AIOKafkaConsumer(
        bootstrap_servers=broker, auto_offset_reset="earliest", fetch_max_wait_ms=50
    ) as consumer:
        consumer.assign(places)
        ends = await consumer.end_offsets(places)
        for place in sorted(places):
            while await consumer.position(place) < ends[place]:
                records.append(as_json(await consumer.getone(place)))
    return records


def as_json(record):
    stored = {
        "topic": record.topic,
        "partition": record.partition,
        "key": record.key and record.key.decode(),
        "headers": [[name, value.decode()] for name, value in record.headers],
    }
    if kind_of(record.topic) in MESSAGES:
        return stored | {"base64": base64.b64encode(record.value).decode()}
    return stored | {"text": record.value.decode()}


def renamed(dumped, old, new):
    """A dump under another topic prefix."""
    assert len(old) == len(new)
    records = []
    for record in dumped["records"]:
        if "base64" in record:
            value = value_of(record).replace(old.encode(), new.encode())
            record = record | {"base64": base64.b64encode(value).decode()}
        records.append(record)
    return json.loads(json.dumps(dumped | {"records": records}).replace(f"{old}.", f"{new}."))


def renamed_stream_id(stream_id, old, new):
    value = base64.urlsafe_b64decode(f"{stream_id}==").replace(old.encode(), new.encode())
    return base64.urlsafe_b64encode(value).decode().rstrip("=")


async def restore(broker, dumped):
    """Make Kafka as it was at the dump, with every deadline as far off as it was then."""
    async with kafka.admin(broker) as admin:
        topics = [NewTopic(name, count, 1) for name, count in dumped["topics"].items()]
        await admin.create_topics(topics)
    elapsed_ms = now_ms() - dumped["time_ms"]
    async with kafka.producer(broker, enable_idempotence=True) as producer:
        stored = [
            await producer.send(
                record["topic"],
                postponed(record, elapsed_ms),
                record["key"] and record["key"].encode(),
                record["partition"],
                headers=[(name, value.encode()) for name, value in record["headers"]],
            )
            for record in dumped["records"]
        ]
        await asyncio.gather(*stored)
    batches = map(message_of, in_topic(dumped["records"], "replies"))
    generation = max(event.epoch for batch in batches for event in batch.events)
    groups = {commit["group"] for commit in dumped["commits"]}
    await asyncio.gather(*(restore_group(broker, dumped, each, generation) for each in groups))


def postponed(record, milliseconds):
    message = message_of(record)
    if isinstance(message, pb.Request):
        message.created_ms += milliseconds
        message.deadline_ms += milliseconds
    elif isinstance(message, pb.Control):
        for cancel in message.cancels:
            cancel.deadline_ms += milliseconds
    else:
        return value_of(record)
    return message.SerializeToString()


async def restore_group(broker, dumped, group, generation):
    """Join the group `generation` times, which is the only way to raise its generation.

    Otherwise readers would drop new events, whose epoch would be lower than the restored ones'.
    """
    commits = {
        TopicPartition(commit["topic"], commit["partition"]): (commit["offset"], commit["metadata"])
        for commit in dumped["commits"]
        if commit["group"] == group
    }
    topics = {place.topic for place in commits}
    for _ in range(generation):
        async with AIOKafkaConsumer(
            *topics,
            bootstrap_servers=broker,
            group_id=group,
            enable_auto_commit=False,
            fetch_max_wait_ms=50,
        ) as consumer:
            await consumer.commit(commits)
