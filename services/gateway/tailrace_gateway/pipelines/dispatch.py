"""Runs each job once its model can, and moves it aside while it would hold up others."""

import asyncio
import contextlib
from http import HTTPStatus

from tailrace_gateway.apis.batch import Ticket, run_line
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST
from tailrace_gateway.pipelines.job import Job, Reply
from tailrace_gateway.pipelines.waiting import WaitingTopics
from tailrace_shared.bus.kafka.queue.work_queue import WorkItem
from tailrace_shared.errors import RequestError, UnavailableError

RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 8
# Failures that say nothing of the job itself.
CURABLE = (
    HTTPStatus.GONE,
    CLIENT_CLOSED_REQUEST,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class Dispatcher:
    def __init__(self, frontend: Frontend, waiting: WaitingTopics, max_open_jobs: int) -> None:
        self._frontend = frontend
        self._catalog = frontend.catalog
        self._waiting = waiting
        self._slots = {each.key: asyncio.Semaphore(max_open_jobs) for each in self._catalog.models}

    async def run(
        self, item: WorkItem, job: Job, ticket: Ticket, line: Json, reply: Reply
    ) -> Json | None:
        """The job's response, or None once it is stored in a waiting topic.

        Raises RequestError only if a retry would not cure it.
        """
        pause = RETRY_SECONDS
        waits_for = self._waiting.model_of(item.record.topic)
        while True:
            model, is_served = self._target(line)
            if is_served and await self._take_slot(model, item, waits_for):
                try:
                    caller = caller_of(job)
                    return await run_line(self._frontend, ticket, line, caller, reply.chunk)
                except RequestError as error:
                    if error.status not in CURABLE:
                        raise
                    reply.start_again()
                finally:
                    self._slots[model.key].release()
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
            elif not is_served:
                await asyncio.sleep(RETRY_SECONDS)
                if self._target(line)[1]:
                    continue
            if self._is_in_the_way(item, waits_for) and await self._waiting.put(job, model):
                return None

    def _target(self, line: Json) -> tuple[Model, bool]:
        """The model that a job waits for, and whether an engine could run the job now."""
        body = line.get("body")
        name = body.get("model") if isinstance(body, dict) else None
        try:
            model, adapter = self._catalog.find(name if isinstance(name, str) else None)
        except UnavailableError:  # it may be an adapter of a model that has no engine
            return min(self._catalog.models, key=self._catalog.is_ready), False
        return model, self._catalog.is_ready(model, adapter)

    async def _take_slot(self, model: Model, item: WorkItem, waits_for: Model | None) -> bool:
        slots = self._slots[model.key]
        if slots.locked() and self._is_in_the_way(item, waits_for) and self._waiting.is_usable:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                return await slots.acquire()
        return False

    def _is_in_the_way(self, item: WorkItem, waits_for: Model | None) -> bool:
        """Whether jobs wait behind it, of which some might run now."""
        models = [waits_for] if waits_for else self._catalog.models
        return item.queue.is_full and any(
            self._catalog.is_ready(model) and not self._slots[model.key].locked()
            for model in models
        )


def caller_of(job: Job) -> Caller:
    headers = {name: value.decode("latin-1") for name, value in job.headers if value}
    trace = headers.get("traceparent"), headers.get("tracestate")
    return Caller("kafka", f"topic-{job.topic}", *trace, is_job=True)
