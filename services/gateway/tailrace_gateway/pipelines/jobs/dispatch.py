"""Runs each job once its model is ready, and moves it aside while it would hold up others."""

import asyncio
import contextlib

from tailrace_gateway.apis.batch import LineIdentity, run_line
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.pipelines.calls import (
    MAX_RETRY_SECONDS,
    RETRY_SECONDS,
    RETRYABLE_STATUSES,
    caller_of,
)
from tailrace_gateway.pipelines.jobs.job import Job, Reply
from tailrace_gateway.pipelines.jobs.waiting import WaitingTopics
from tailrace_shared.bus.kafka.queue.work_queue import WorkItem
from tailrace_shared.bus.kafka.records import Output
from tailrace_shared.errors import RequestError, UnavailableError


class Dispatcher:
    """Each model has `max_open_jobs` slots, and a job holds one of them while it runs."""

    def __init__(self, frontend: Frontend, waiting: WaitingTopics, max_open_jobs: int) -> None:
        self._frontend = frontend
        self._catalog = frontend.catalog
        self._waiting = waiting
        self._slots = {each.key: asyncio.Semaphore(max_open_jobs) for each in self._catalog.models}

    async def run(
        self, item: WorkItem, job: Job, identity: LineIdentity, line: Json, reply: Reply
    ) -> Output:
        """Return the job's result, or the copy of it that moves it to a waiting topic.

        Raise RequestError only for a failure that a retry would not cure.
        """
        caller = caller_of(job, tenant=f"topic-{job.topic}")
        pause = RETRY_SECONDS
        while True:
            model, is_ready = self._find_model(line)
            if is_ready and await self._take_slot(model, item):
                try:
                    response = await run_line(
                        self._frontend, identity, line, caller, on_chunk=reply.send_chunk
                    )
                    return reply.result(response, line)
                except RequestError as error:
                    if error.status not in RETRYABLE_STATUSES:
                        raise
                    reply.start_again()
                finally:
                    self._slots[model.key].release()
                await asyncio.sleep(pause)
                pause = min(2 * pause, MAX_RETRY_SECONDS)
            elif not is_ready:
                await asyncio.sleep(RETRY_SECONDS)
                _, has_become_ready = self._find_model(line)
                if has_become_ready:
                    continue
            if self._holds_up_others(item):
                copy = await self._waiting.copy_of(job, model)
                if copy:
                    return copy

    def _find_model(self, line: Json) -> tuple[Model, bool]:
        """The model that a job waits for, and whether an engine could run the job now."""
        body = line.get("body")
        name = body.get("model") if isinstance(body, dict) else None
        try:
            model, adapter = self._catalog.find(name if isinstance(name, str) else None)
        except UnavailableError:
            # The name may be an adapter of a model that has no engine, so wait for such a model.
            return min(self._catalog.models, key=self._catalog.is_ready), False
        return model, self._catalog.is_ready(model, adapter)

    async def _take_slot(self, model: Model, item: WorkItem) -> bool:
        """Wait briefly for a slot, unless the job had better move aside at once."""
        slots = self._slots[model.key]
        if slots.locked() and self._holds_up_others(item) and self._waiting.is_usable:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RETRY_SECONDS):
                return await slots.acquire()
        return False

    def _holds_up_others(self, item: WorkItem) -> bool:
        """Whether its queue can take no more jobs, though some behind it might run now."""
        # A waiting topic holds one model's jobs. The jobs topic holds those of all models.
        topic_model = self._waiting.model_of(item.record.topic)
        models = [topic_model] if topic_model else self._catalog.models
        return item.queue.is_full and any(
            self._catalog.is_ready(model) and not self._slots[model.key].locked()
            for model in models
        )
