"""Every use of aiokafka's private attributes and internal modules.

Any release of aiokafka may change these, so pyproject.toml allows only one minor version, and ruff
keeps them out of other files. tests/shared/bus/kafka/test_compat.py tries each one: run it first
when raising the version.
"""

import asyncio
from collections.abc import Collection, Mapping
from io import BytesIO
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn
from aiokafka.consumer import fetcher
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.commit import OffsetCommitRequest
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy

from tailrace_shared.bus.kafka.records import TopicInfo

USE_BROKERS_RETENTION = -1
METADATA_API_KEY = 3
UUID_BYTES = 16


# Connections


async def try_to_connect(host: str, port: int, security: Mapping[str, Any]) -> None:
    """Open and close one connection. Unlike a client's `start`, it raises a failure's cause."""
    connection = await create_conn(host, port, **security)
    connection.close()


async def force_close(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """Finish a `stop` that hung: end the client's sending or fetching, and close its sockets."""
    if isinstance(client, AIOKafkaProducer):
        parts = [client._sender, client.client]
    else:
        parts = [client._fetcher, client._client]
    for part in parts:
        if part is not None:  # a consumer that never started has no fetcher
            await asyncio.gather(part.close(), return_exceptions=True)


async def refresh_metadata(producer: AIOKafkaProducer) -> None:
    """Make the producer look at its topics now. By itself it does so every five minutes."""
    await producer.client.force_metadata_update()


# Consumer groups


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


# Topic ids. aiokafka's own Metadata request is too old to return them, and may create topics.


async def describe_topics(
    admin: AIOKafkaAdminClient, names: Collection[str] | None
) -> dict[str, TopicInfo]:
    """Those of the named topics that exist, or every topic if `names` is None."""
    return topics_in(await admin._send_request(MetadataRequest(names)))


async def describe_topic_at_coordinator(consumer: AIOKafkaConsumer, name: str) -> TopicInfo | None:
    """The topic as the broker that takes this consumer's commits sees it, or None if it is gone."""
    response = await consumer._coordinator._send_req(MetadataRequest([name]))
    return topics_in(response).get(name)


def topics_in(response: Response) -> dict[str, TopicInfo]:
    found = {}
    for topic in response.to_object()["topics"]:
        partitions = topic["partitions"]
        if partitions:
            found[topic["topic"]] = TopicInfo(
                partitions=len(partitions),
                replicas=len(partitions[0]["replicas"]),
                id=topic.get("topic_id", b""),
            )
    return found


class Uuid:
    """A field type of Kafka's protocol that aiokafka lacks."""

    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(UUID_BYTES)

    @staticmethod
    def repr(value: bytes) -> str:
        return value.hex()


def array_of_structs(**fields: Any) -> Any:
    return CompactArray(*fields.items(), tagged_fields=())


TEXT = CompactString("utf-8")
NODE_IDS = CompactArray(Int32)


class MetadataResponseV10(Response):  # type: ignore[misc]
    API_KEY = METADATA_API_KEY
    API_VERSION = 10
    PARTITIONS = array_of_structs(
        error_code=Int16,
        partition=Int32,
        leader=Int32,
        leader_epoch=Int32,
        replicas=NODE_IDS,
        isr=NODE_IDS,
        offline_replicas=NODE_IDS,
    )
    TOPICS = array_of_structs(
        error_code=Int16,
        topic=TEXT,
        topic_id=Uuid,
        is_internal=Boolean,
        partitions=PARTITIONS,
        authorized_operations=Int32,
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", array_of_structs(node_id=Int32, host=TEXT, port=Int32, rack=TEXT)),
        ("cluster_id", TEXT),
        ("controller_id", Int32),
        ("topics", TOPICS),
        ("authorized_operations", Int32),
        tagged_fields=(),
    )


class MetadataRequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY = METADATA_API_KEY
    API_VERSION = 10
    RESPONSE_TYPE = MetadataResponseV10
    SCHEMA = Schema(
        ("topics", array_of_structs(topic_id=Uuid, topic=TEXT)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class MetadataRequest(Request[MetadataRequest_v4 | MetadataRequestV10]):  # type: ignore[misc]
    """aiokafka calls `build` with the later of the two versions that the broker supports."""

    API_KEY = METADATA_API_KEY

    def __init__(self, names: Collection[str] | None) -> None:
        self._names = None if names is None else list(names)

    def build(self, version: Any) -> Any:
        if version is MetadataRequest_v4:
            return version(topics=self._names, allow_auto_topic_creation=False)
        no_id = bytes(UUID_BYTES)
        return version(
            topics=None if self._names is None else [(no_id, name) for name in self._names],
            allow_auto_topic_creation=False,
            include_cluster_authorized_operations=False,
            include_topic_authorized_operations=False,
        )


# Header names that are not UTF-8. aiokafka raises on such a record, and never gets past it.


def tolerate_invalid_header_names() -> None:
    """Make every consumer in this process replace the invalid bytes in header names.

    This selects a slower parser, so call it only after a fetch has raised UnicodeDecodeError.
    """
    fetcher.MemoryRecords = LenientRecords


class LenientBuffer(bytearray):
    """Bytes whose slices decode with replacement characters where they would raise."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return LenientBuffer(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        self._buffer: bytearray = LenientBuffer(self._buffer)


class LenientRecords(_MemoryRecordsPy):  # type: ignore[misc]
    def next_batch(self) -> Any:
        raw = self._next_slice
        batch = super().next_batch()
        if raw and raw[self.MAGIC_OFFSET] >= 2:  # older formats have no headers
            return LenientBatch(raw)
        return batch
