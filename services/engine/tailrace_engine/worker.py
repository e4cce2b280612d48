"""Stands between the bus and the core, and outlives the core."""

import asyncio
import itertools
import time

import structlog

from tailrace_engine.card import complete_card
from tailrace_engine.core_process import CoreFactory, CoreProcess
from tailrace_engine.job import Job
from tailrace_engine.messages import Abort, Capacity, Report
from tailrace_engine.settings import EngineSettings
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.errors import RequestError
from tailrace_shared.events import cancelled_event, error_event, expired, now_ms
from tailrace_shared.v1.events_pb2 import Event, Load, ModelCard, Request
from tailrace_shared.validation import check_request

log = structlog.get_logger()


class EngineWorker:
    def __init__(
        self, bus: EngineBus, build: CoreFactory, draft: ModelCard, settings: EngineSettings
    ) -> None:
        self.card, self.load = draft, Load()
        self.core = CoreProcess(build)
        self._bus, self._build, self._settings = bus, build, settings
        self._jobs: dict[bytes, Job] = {}
        self._in_core: dict[int, Job] = {}
        self._tickets = itertools.count()
        self._core_is_up = False
        self._last_progress = 0.0

    async def ready(self) -> Capacity:
        capacity = self._capacity = await self.core.ready()
        self.card, self._core_is_up = complete_card(self.card, capacity), True
        return capacity

    async def run(self) -> None:
        """Serve until cancelled. Raises StartupError if a dead core cannot be replaced."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._bus.serve(self))
            tasks.create_task(self._watch_progress())
            while True:
                while report := await self.core.receive():
                    self._record(report)
                await self._replace_core()

    def close(self) -> None:
        self.core.kill()
        for job in self._jobs.values():
            job.expiry.cancel()

    def start(self, request: Request) -> None:
        seconds_left = (request.deadline_ms - now_ms()) / 1000
        try:
            check_request(request, self.card)
            if seconds_left <= 0:
                raise expired()
        except RequestError as error:
            self._bus.emit([error_event(request.id, error)])
            return
        expiry = asyncio.get_running_loop().call_later(
            seconds_left, lambda: self._end(error_event(request.id, expired()))
        )
        job = self._jobs[request.id] = Job(request, expiry)
        self._enter_core(job)

    def cancel(self, request_id: bytes) -> None:
        self._end(cancelled_event(request_id))

    def _end(self, final: Event) -> None:
        if job := self._jobs.pop(final.request_id, None):
            job.expiry.cancel()
            if job.ticket is not None:
                del self._in_core[job.ticket]
                self.core.send(Abort(job.ticket))
            self._bus.emit([final])

    def _enter_core(self, job: Job) -> None:
        if not self._core_is_up:
            return
        if not self._in_core:
            self._last_progress = time.monotonic()
        job.ticket = next(self._tickets)
        self._in_core[job.ticket] = job
        priority = job.request.priority if self._settings.scheduling_policy == "priority" else 0
        self.core.send(job.command(job.ticket, priority))

    def _record(self, report: Report) -> None:
        self._last_progress = time.monotonic()
        self.load = Load(
            running=report.running, waiting=report.waiting, kv_cache_usage=report.kv_cache_usage
        )
        events = []
        for output in report.outputs:
            if job := self._in_core.get(output.id):
                events.append(job.record(output))
                if output.finish:
                    job.expiry.cancel()
                    del self._in_core[output.id], self._jobs[job.request.id]
        self._bus.emit(events)

    async def _replace_core(self) -> None:
        log.error("the core died; restarting it", status=self.core.kill(), requests=len(self._jobs))
        self._core_is_up = False
        while self._in_core:
            self._in_core.popitem()[1].ticket = None
        self.core = CoreProcess(self._build, self._capacity)
        await self.core.ready()
        self._core_is_up = True
        for job in self._jobs.values():
            self._enter_core(job)

    async def _watch_progress(self) -> None:
        timeout = self._settings.step_timeout
        while True:
            await asyncio.sleep(timeout / 4)
            if self._in_core and time.monotonic() - self._last_progress > timeout:
                log.error("the core finished no step in time; killing it", step_timeout=timeout)
                self.core.kill()
