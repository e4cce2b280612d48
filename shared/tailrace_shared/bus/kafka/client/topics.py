"""Describes, creates and deletes topics."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import structlog
from aiokafka import errors
from aiokafka.admin import NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tailrace_shared.bus.kafka.client import compat
from tailrace_shared.bus.kafka.client.connection import Connection, TopicError
from tailrace_shared.bus.kafka.names import SHARED
from tailrace_shared.bus.kafka.records import TopicInfo
from tailrace_shared.settings import LifetimeSettings

log = structlog.get_logger()

CONTROL_PARTITIONS = 2
SHARED_REPLY_PARTITIONS = 4
PIPELINE_PARTITIONS = 8
MIN_SEGMENT_MS = 60_000
DEFAULT_REPLICAS = 3
CREATION_TIMEOUT_SECONDS = 30
CREATION_POLL_SECONDS = 0.02
NO_SUCH_TOPIC = (errors.UnknownTopicOrPartitionError, errors.InvalidTopicError)


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    # Whether records are kept only for a request's lifetime, and not for the broker's default time.
    short_retention: bool = True


class Topics:
    """The `for_` methods say which topics a purpose needs. The other methods talk to Kafka."""

    def __init__(self, connection: Connection, lifetime: LifetimeSettings) -> None:
        self._connection = connection
        self._names = connection.names
        self._retention_ms = round(lifetime.retention * 1000)
        self._control_replicas = 0  # of the control topic, once it has been seen

    def for_models(self, model_keys: Iterable[str]) -> list[TopicSpec]:
        partitions = self._connection.settings.request_partitions
        specs = [
            TopicSpec(self._names.control, CONTROL_PARTITIONS),
            *self.for_outputs([self._names.dead_letters]),
        ]
        for key in model_keys:
            specs.append(TopicSpec(self._names.requests(key), partitions))
            specs.append(TopicSpec(self._names.requests(key, jobs=True), partitions))
        return specs

    def for_replies(self, gateway_id: str, suffixes: Iterable[int | str]) -> list[TopicSpec]:
        return [
            TopicSpec(
                self._names.replies(gateway_id, suffix),
                SHARED_REPLY_PARTITIONS if suffix == SHARED else 1,
            )
            for suffix in suffixes
        ]

    def for_jobs(self, jobs_topic: str) -> list[TopicSpec]:
        return self.for_outputs([jobs_topic, self._names.results])

    def for_outputs(self, names: Iterable[str]) -> list[TopicSpec]:
        """Topics that hold users' own records, and so keep them for the broker's default time."""
        return [
            TopicSpec(
                name,
                partitions=1 if name == self._names.dead_letters else PIPELINE_PARTITIONS,
                short_retention=False,
            )
            for name in dict.fromkeys(names)
        ]

    def for_waiting(self, jobs_topic: str, model_name: str) -> TopicSpec:
        [spec] = self.for_outputs([self._names.waiting(jobs_topic, model_name)])
        return spec

    async def describe(self, names: Collection[str] | None = None) -> dict[str, TopicInfo]:
        """Those of the named topics that exist, or every topic if `names` is None."""
        async with self._connection.admin() as admin:
            return await compat.describe_topics(admin, names)

    async def ensure(self, specs: Collection[TopicSpec]) -> dict[str, TopicInfo]:
        """Create the topics that are missing, and describe them all.

        It looks before it creates, so a service that may not create topics can use existing ones.
        """
        names = {spec.name for spec in specs}
        async with self._connection.admin() as admin:
            brokers = (await admin.describe_cluster())["brokers"]
            addresses = self._connection.settings.brokers + [address_of(each) for each in brokers]
            self._connection.brokers = list(dict.fromkeys(addresses))
            existing = await compat.describe_topics(admin, {*names, self._names.control})
            if self._names.control in existing:
                self._control_replicas = existing[self._names.control].replicas
            missing = [spec for spec in specs if spec.name not in existing]
            if not missing:
                return existing
            # Match the control topic, or a broker that is down would mean fewer replicas.
            replicas = self._control_replicas or min(DEFAULT_REPLICAS, len(brokers))
            await self._create(admin, missing, replicas)
            return await wait_for_topics(admin, names)

    async def grow_control(self) -> None:
        """Give the control topic its two partitions. A broker that auto-creates it makes one."""
        name = self._names.control
        async with self._connection.admin() as admin:
            try:
                await admin.create_partitions({name: NewPartitions(CONTROL_PARTITIONS)})
            except errors.InvalidPartitionsError:
                pass  # another service was quicker
            except errors.BrokerResponseError as error:
                raise TopicError(
                    f"the topic {name} needs {CONTROL_PARTITIONS} partitions ({error})"
                ) from error

    async def delete(self, names: list[str]) -> None:
        async with self._connection.admin() as admin:
            response = await admin.delete_topics(names)
        for name, code in response.topic_error_codes:
            if code and errors.for_code(code) not in NO_SUCH_TOPIC:
                raise TopicError(f"cannot delete {name}: {errors.for_code(code).message}")

    async def max_message_bytes(self, name: str) -> int | None:
        """The topic's limit on a record's size, or None if this service may not read it."""
        limits = await self._read_setting([name], "max.message.bytes")
        return limits.get(name)

    async def warn_of_short_retention(self, specs: Iterable[TopicSpec]) -> None:
        names = [spec.name for spec in specs if spec.short_retention]
        retentions = await self._read_setting(names, "retention.ms")
        for topic, retention_ms in retentions.items():
            if 0 <= retention_ms < self._retention_ms:
                log.warning(
                    "a topic is kept for less than --max-request-time plus --resume-window",
                    topic=topic,
                    retention_ms=retention_ms,
                    needed_ms=self._retention_ms,
                )

    async def _read_setting(self, names: Iterable[str], key: str) -> dict[str, int]:
        resources = [ConfigResource(ConfigResourceType.TOPIC, name, {key: None}) for name in names]
        async with self._connection.admin() as admin:
            [response] = await admin.describe_configs(resources)
        values = {}
        for *_, topic, entries in response.resources:
            if entries:
                _, value, *_ = entries[0]
                values[topic] = int(value)
        return values

    async def _create(self, admin: Any, specs: list[TopicSpec], replicas: int) -> None:
        replicas = self._connection.settings.replication_factor or replicas
        common = {
            "max.message.bytes": str(self._connection.settings.kafka_max_message_bytes),
            "min.insync.replicas": "2" if replicas >= 3 else "1",
        }
        # Kafka deletes only closed segments. These hold users' text, so they are closed early.
        short_retention = {
            "retention.ms": str(self._retention_ms),
            "segment.ms": str(max(MIN_SEGMENT_MS, self._retention_ms // 4)),
        }
        topics = []
        for spec in specs:
            config = (common | short_retention) if spec.short_retention else common
            topics.append(NewTopic(spec.name, spec.partitions, replicas, topic_configs=config))
        response = await admin.create_topics(topics)
        for name, code, message in response.topic_errors:
            if code and code != errors.TopicAlreadyExistsError.errno:
                raise TopicError(
                    f"cannot create the topic {name} ({message or errors.for_code(code).message}); "
                    "if services may not, run `tailrace topics create` as a user who may"
                )


async def wait_for_topics(admin: Any, names: set[str]) -> dict[str, TopicInfo]:
    """Describe new topics. They reach the brokers' metadata a moment after they are created."""
    async with asyncio.timeout(CREATION_TIMEOUT_SECONDS):
        while True:
            existing = await compat.describe_topics(admin, names)
            if names <= existing.keys():
                return existing
            await asyncio.sleep(CREATION_POLL_SECONDS)


def address_of(broker: dict[str, Any]) -> str:
    host = broker["host"]
    return f"[{host}]:{broker['port']}" if ":" in host else f"{host}:{broker['port']}"
