"""Each model's waiting topic, where its jobs go when they would hold up other models' jobs."""

import asyncio
import math
import time
from collections.abc import Sequence

import structlog

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.pipelines.jobs.job import Job
from tailrace_shared.bus.kafka.client.connection import TRANSIENT
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.records import Output, RefusedError
from tailrace_shared.errors import first_line

log = structlog.get_logger()

RETRY_SECONDS = 30
OVERSIZE_PAUSE_SECONDS = 1  # The caller tries again at once, and must not spin.
BROKERS_DEFAULT_MAX_BYTES = 1 << 20
BATCH_OVERHEAD_BYTES = 100
LENGTH_BYTES = 5


class WaitingTopics:
    """A waiting topic is created when a job first needs it, so most deployments have none."""

    def __init__(
        self, watch: TopicWatch, writer: Writer, jobs_topic: str, models: Sequence[Model]
    ) -> None:
        self._watch = watch
        self._writer = writer
        self._specs = {
            model.key: watch.topics.for_waiting(jobs_topic, model.names[0]) for model in models
        }
        self._model_of = {self._specs[model.key].name: model for model in models}
        self._max_bytes: dict[str, int] = {}  # of a record, by topic
        self._creating = asyncio.Lock()
        self._failed_at = -math.inf

    @property
    def names(self) -> list[str]:
        return list(self._model_of)

    @property
    def is_usable(self) -> bool:
        """False for a while after a job could not be moved."""
        return time.monotonic() > self._failed_at + RETRY_SECONDS

    def model_of(self, topic: str) -> Model | None:
        return self._model_of.get(topic)

    async def keep(self, topic: str) -> None:
        """Create the topic if it is missing, now and whenever it is deleted."""
        async with self._creating:
            if topic not in self._max_bytes:
                await self._watch.keep([self._specs[self._model_of[topic].key]])
                limit = await self._watch.topics.max_message_bytes(topic)
                self._max_bytes[topic] = limit or BROKERS_DEFAULT_MAX_BYTES

    async def copy_of(self, job: Job, model: Model) -> Output | None:
        """The record that moves a job to the model's waiting topic. None if it must stay."""
        topic = self._specs[model.key].name
        if not self.is_usable:
            return None
        try:
            await self.keep(topic)
        except TRANSIENT as error:
            if self.is_usable:
                log.warning("jobs that cannot run hold up others", cause=first_line(error))
            self._failed_at = time.monotonic()
            return None

        def dead_letter(error: RefusedError) -> Output:
            return self._writer.dead_letter_for(job, f"it cannot move to wait: {error}")

        copy = Output(
            topic=topic,
            value=job.value or b"",
            key=job.key,
            headers=job.headers_for_waiting(),
            instead=dead_letter,
        )
        if size_on_the_wire(copy) > self._max_bytes[topic]:
            await asyncio.sleep(OVERSIZE_PAUSE_SECONDS)
            return None
        return copy


def size_on_the_wire(output: Output) -> int:
    """At least the size of a batch that holds only this record."""
    parts = [output.key, output.value]
    for name, value in output.headers:
        parts += [name.encode(), value]
    return BATCH_OVERHEAD_BYTES + sum(len(part or b"") + LENGTH_BYTES for part in parts)
