"""Describes, creates and deletes topics."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import structlog
from aiokafka import errors
from aiokafka.admin import NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tailrace_shared.bus.kafka.client import metadata
from tailrace_shared.bus.kafka.client.connection import Connection, TopicError
from tailrace_shared.bus.kafka.client.metadata import TopicInfo
from tailrace_shared.bus.kafka.names import SHARED
from tailrace_shared.settings import LifetimeSettings

log = structlog.get_logger()

CONTROL_PARTITIONS = 2
SHARED_REPLY_PARTITIONS = 4
PIPELINE_PARTITIONS = 8
SHORTEST_SEGMENT_MS = 60_000
ABSENT = (errors.UnknownTopicOrPartitionError, errors.InvalidTopicError)


@dataclass(frozen=True)
class TopicSpec:
    name: str
    partitions: int
    transient: bool = True  # kept for a request's lifetime; others as long as the broker likes


class Topics:
    def __init__(self, connection: Connection, lifetime: LifetimeSettings) -> None:
        self._connection, self._names = connection, connection.names
        self._retention_ms = round(lifetime.retention * 1000)
        self._replicas = 0

    def for_models(self, model_keys: Iterable[str]) -> list[TopicSpec]:
        names, partitions = self._names, self._connection.settings.request_partitions
        queues = [names.requests(key, jobs=jobs) for key in model_keys for jobs in (False, True)]
        return [
            TopicSpec(names.control, CONTROL_PARTITIONS),
            TopicSpec(names.dead_letters, 1, transient=False),
            *(TopicSpec(name, partitions) for name in queues),
        ]

    def for_replies(self, gateway_id: str, leases: Iterable[int | str]) -> list[TopicSpec]:
        return [
            TopicSpec(
                self._names.replies(gateway_id, lease),
                SHARED_REPLY_PARTITIONS if lease == SHARED else 1,
            )
            for lease in leases
        ]

    def for_pipelines(self, jobs_topic: str) -> list[TopicSpec]:
        names = jobs_topic, self._names.results
        return [TopicSpec(name, PIPELINE_PARTITIONS, transient=False) for name in names]

    def for_waiting(self, jobs_topic: str, model_name: str) -> TopicSpec:
        name = self._names.waiting(jobs_topic, model_name)
        return TopicSpec(name, PIPELINE_PARTITIONS, transient=False)

    async def describe(self, names: Collection[str] | None = None) -> dict[str, TopicInfo]:
        """Those of `names` that exist, or every topic."""
        async with self._connection.admin() as admin:
            return await describe(admin, names)

    async def ensure(self, specs: Collection[TopicSpec]) -> dict[str, TopicInfo]:
        """Looks first, so that a service with no right to create topics can use existing ones."""
        names = {spec.name for spec in specs}
        async with self._connection.admin() as admin:
            brokers = (await admin.describe_cluster())["brokers"]
            found = [address_of(broker) for broker in brokers]
            self._connection.brokers = list(
                dict.fromkeys(self._connection.settings.brokers + found)
            )
            existing = await describe(admin, {*names, self._names.control})
            if control := existing.get(self._names.control):
                self._replicas = control.replicas
            if missing := [spec for spec in specs if spec.name not in existing]:
                # A cluster with a broker down must not get topics with fewer replicas.
                await self._create(admin, missing, self._replicas or min(3, len(brokers)))
                async with asyncio.timeout(30):
                    while not names <= (existing := await describe(admin, names)).keys():  # noqa: ASYNC110
                        await asyncio.sleep(0.02)
        return existing

    async def grow_control(self) -> None:
        """A broker that creates topics by itself gives it one partition, and it needs two."""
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
            if code and errors.for_code(code) not in ABSENT:
                raise TopicError(f"cannot delete {name}: {errors.for_code(code).message}")

    async def max_message_bytes(self, name: str) -> int | None:
        """None if this service may not read the topic's settings."""
        return (await self._read_setting([name], "max.message.bytes")).get(name)

    async def warn_of_short_retention(self, specs: Iterable[TopicSpec]) -> None:
        names = [spec.name for spec in specs if spec.transient]
        for topic, retention_ms in (await self._read_setting(names, "retention.ms")).items():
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
        return {topic: int(entries[0][1]) for *_, topic, entries in response.resources if entries}

    async def _create(self, admin: Any, specs: list[TopicSpec], replicas: int) -> None:
        replicas = self._connection.settings.replication_factor or replicas
        common = {
            "max.message.bytes": self._connection.settings.kafka_max_message_bytes,
            "min.insync.replicas": 2 if replicas >= 3 else 1,
        }
        # Only closed segments are deleted, and these hold users' text.
        brief = {
            "retention.ms": self._retention_ms,
            "segment.ms": max(SHORTEST_SEGMENT_MS, self._retention_ms // 4),
        }
        topics = []
        for spec in specs:
            config = {k: str(v) for k, v in (common | brief if spec.transient else common).items()}
            topics.append(NewTopic(spec.name, spec.partitions, replicas, topic_configs=config))
        for name, code, message in (await admin.create_topics(topics)).topic_errors:
            if code and code != errors.TopicAlreadyExistsError.errno:
                raise TopicError(
                    f"cannot create the topic {name} ({message or errors.for_code(code).message}); "
                    "if services may not, run `tailrace topics create` as a user who may"
                )


async def describe(admin: Any, names: Collection[str] | None) -> dict[str, TopicInfo]:
    return await metadata.describe(admin._send_request, names)


def address_of(broker: dict[str, Any]) -> str:
    host = broker["host"]
    return f"[{host}]:{broker['port']}" if ":" in host else f"{host}:{broker['port']}"
