"""An operator's work on a deployment's topics. Each method returns the lines to print."""

from collections.abc import Mapping

from tailrace_shared.bus.kafka.client import control, reader
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.client.topics import Topics
from tailrace_shared.bus.kafka.names import SHARED
from tailrace_shared.bus.kafka.records import Record
from tailrace_shared.bus.kafka.settings import ReplySettings
from tailrace_shared.events import now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import Control

LEAST_SILENCE_SECONDS = 60


class TopicAdmin:
    def __init__(self, connection: Connection, lifetime: LifetimeSettings) -> None:
        self._connection, self._names, self._lifetime = connection, connection.names, lifetime
        self._topics = Topics(connection, lifetime)

    async def listing(self) -> list[str]:
        found = await self._topics.describe()
        return [
            f"{name}\tpartitions={info.partitions}\treplicas={info.replicas}"
            for name, info in sorted(found.items())
            if self._names.kind(name)
        ]

    async def create(
        self, models: Mapping[str, str], replies: ReplySettings, jobs_topic: str | None
    ) -> list[str]:
        """`models` has each model's key, by its name."""
        topics = self._topics
        jobs_topic = jobs_topic or self._names.jobs
        specs = [
            *topics.for_models(models.values()),
            *topics.for_pipelines(jobs_topic),
            *(topics.for_waiting(jobs_topic, name) for name in models),
            *topics.for_replies(str(replies.gateway_id), [SHARED, *range(replies.pool_size)]),
        ]
        existing = await topics.describe()
        await topics.ensure(specs)
        return [spec.name for spec in specs if spec.name not in existing]

    async def prune(self, *, dry_run: bool) -> list[str]:
        """Until a gateway's last request has expired, another may still resume it."""
        existing, present = await self._topics.describe(), set[str | None]([None])
        oldest = now_ms() - max(self._lifetime.retention, LEAST_SILENCE_SECONDS) * 1000

        def note(record: Record) -> None:
            if record.timestamp >= oldest:
                present.update(each.gateway_id for each in reader.messages(Control, record))

        if self._names.control in existing:
            spans = await reader.bounds(self._connection, [control.statuses(self._connection)])
            await reader.read_spans(self._connection, spans, note)
        gone = sorted(name for name in existing if self._names.gateway_of(name) not in present)
        if gone and not dry_run:
            await self._topics.delete(gone)
        return gone
