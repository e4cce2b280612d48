"""Topic ids. aiokafka's own Metadata request is too old to return them, and may create topics."""

from collections.abc import Collection
from io import BytesIO
from typing import Any

from aiokafka import AIOKafkaConsumer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

from tailrace_shared.bus.kafka.records import TopicInfo

METADATA_API_KEY = 3
UUID_BYTES = 16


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
