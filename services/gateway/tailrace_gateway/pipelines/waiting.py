"""Each model's waiting topic, where its jobs go when they would hold up other models' jobs."""

import asyncio
import math
import time
from collections.abc import Sequence

import structlog

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.pipelines.job import Job
from tailrace_shared.bus.kafka.client.connection import TRANSIENT
from tailrace_shared.bus.kafka.client.watch import TopicWatch
from tailrace_shared.bus.kafka.client.writer import Writer
from tailrace_shared.bus.kafka.records import OversizeError
from tailrace_shared.errors import first_line

log = structlog.get_logger()

RETRY_SECONDS = 30
OVERSIZE_PAUSE_SECONDS = 1  # The caller tries again at once, and must not spin.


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
            if not self._watch.keeps(topic):
                await self._watch.keep([self._specs[self._model_of[topic].key]])

    async def put(self, job: Job, model: Model) -> bool:
        """Move a job to the model's waiting topic. Return False if it must wait where it is."""
        topic = self._specs[model.key].name
        if not self.is_usable:
            return False
        try:
            await self.keep(topic)
            headers = job.headers_for_waiting()
            await self._writer.append(topic, None, job.value or b"", job.key, headers)
        except OversizeError:
            await asyncio.sleep(OVERSIZE_PAUSE_SECONDS)
            return False
        except TRANSIENT as error:
            if self.is_usable:
                log.warning("jobs that cannot run hold up others", cause=first_line(error))
            self._failed_at = time.monotonic()
            return False
        return True
