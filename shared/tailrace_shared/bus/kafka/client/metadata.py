"""Asks a broker about topics. aiokafka's own request gets no topic ids, and may create topics."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

METADATA_KEY = 3
UUID_BYTES = 16
TEXT = CompactString("utf-8")
NODES = CompactArray(Int32)


@dataclass(frozen=True)
class TopicInfo:
    partitions: int
    replicas: int
    id: bytes  # a topic that is made again has a new one; empty before Kafka 2.8


class Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(UUID_BYTES)

    @staticmethod
    def repr(value: bytes) -> str:
        return value.hex()


def structs(**fields: Any) -> Any:
    return CompactArray(*fields.items(), tagged_fields=())


class MetadataResponseV10(Response):  # type: ignore[misc]
    API_KEY = METADATA_KEY
    API_VERSION = 10
    PARTITIONS = structs(
        error_code=Int16,
        partition=Int32,
        leader=Int32,
        leader_epoch=Int32,
        replicas=NODES,
        isr=NODES,
        offline_replicas=NODES,
    )
    TOPICS = structs(
        error_code=Int16,
        topic=TEXT,
        topic_id=Uuid,
        is_internal=Boolean,
        partitions=PARTITIONS,
        authorized_operations=Int32,
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", structs(node_id=Int32, host=TEXT, port=Int32, rack=TEXT)),
        ("cluster_id", TEXT),
        ("controller_id", Int32),
        ("topics", TOPICS),
        ("authorized_operations", Int32),
        tagged_fields=(),
    )


class MetadataRequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY = METADATA_KEY
    API_VERSION = 10
    RESPONSE_TYPE = MetadataResponseV10
    SCHEMA = Schema(
        ("topics", structs(topic_id=Uuid, topic=TEXT)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class MetadataRequest(Request[MetadataRequest_v4 | MetadataRequestV10]):  # type: ignore[misc]
    """aiokafka builds the latest of the two versions that the broker has."""

    API_KEY = METADATA_KEY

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


async def describe(
    send: Callable[[Any], Awaitable[Any]], names: Collection[str] | None
) -> dict[str, TopicInfo]:
    """Those of `names` that exist, or every topic."""
    response = await send(MetadataRequest(names))
    found = {}
    for topic in response.to_object()["topics"]:
        if partitions := topic["partitions"]:
            replicas = len(partitions[0]["replicas"])
            found[topic["topic"]] = TopicInfo(len(partitions), replicas, topic.get("topic_id", b""))
    return found
