"""The work of `tailrace topics`. Each method returns the lines to print."""

from collections.abc import Iterable, Mapping

from tailrace_shared.bus.kafka.client import control, reader
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.names import SHARED
from tailrace_shared.bus.kafka.records import Record
from tailrace_shared.bus.kafka.settings import ReplySettings
from tailrace_shared.events import now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import Control

MIN_SILENCE_SECONDS = 60  # before a gateway counts as gone, however short the retention is


class TopicAdmin:
    def __init__(self, connection: Connection, lifetime: LifetimeSettings) -> None:
        self._connection = connection
        self._names = connection.names
        self._lifetime = lifetime
        self._topics = Topics(connection, lifetime)

    async def listing(self) -> list[str]:
        found = await self._topics.describe()
        return [
            f"{name}\tpartitions={info.partitions}\treplicas={info.replicas}"
            for name, info in sorted(found.items())
            if self._names.kind(name)
        ]

    async def create(
        self,
        models: Mapping[str, str],
        replies: ReplySettings,
        jobs_topic: str | None,
        pipeline_topics: Iterable[str] = (),
    ) -> list[str]:
        """Create the topics that are missing. `models` maps each model's name to its key."""
        topics = self._topics
        jobs_topic = jobs_topic or self._names.jobs
        specs = [
            *topics.for_models(models.values()),
            *topics.for_jobs(jobs_topic),
            *topics.for_outputs(set(pipeline_topics) - {self._names.dead_letters}),
            *(topics.for_waiting(jobs_topic, name) for name in models),
            *topics.for_replies(str(replies.gateway_id), [SHARED, *range(replies.pool_size)]),
        ]
        existing = await topics.describe()
        await topics.ensure(specs)
        return [spec.name for spec in specs if spec.name not in existing]

    async def prune(self, *, dry_run: bool) -> list[str]:
        """Delete the reply topics of gateways that have been silent for the retention time.

        Until then, another gateway may still resume one of their streams.
        """
        existing = await self._topics.describe()
        recent = await self._recent_gateways() if self._names.control in existing else set()
        unused = []
        for name in sorted(existing):
            gateway_id = self._names.gateway_of(name)
            if gateway_id is not None and gateway_id not in recent:
                unused.append(name)
        if unused and not dry_run:
            await self._topics.delete(unused)
        return unused

    async def _recent_gateways(self) -> set[str]:
        """The ids of the gateways that have sent a heartbeat within the retention time."""
        since_ms = now_ms() - max(self._lifetime.retention, MIN_SILENCE_SECONDS) * 1000
        gateway_ids: set[str] = set()

        def note_heartbeat(record: Record) -> None:
            if record.timestamp >= since_ms:
                gateway_ids.update(each.gateway_id for each in reader.messages(Control, record))

        partition = control.heartbeat_partition(self._connection)
        spans = await reader.fetch_spans(self._connection, [partition])
        await reader.read_spans(self._connection, spans, note_heartbeat)
        return gateway_ids
