"""Stands between the bus and the core, and outlives the core."""

import asyncio
import itertools
import time
from collections.abc import Callable

import structlog
from prometheus_client import CollectorRegistry

from tailrace_engine.core.main import CoreFactory
from tailrace_engine.messages import AbortRequest, EngineInfo, StepOutput
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.core_process import CoreProcess
from tailrace_engine.worker.fingerprint import Fingerprints
from tailrace_engine.worker.metrics import EngineObserver, Timeline
from tailrace_engine.worker.model_card import complete_card
from tailrace_engine.worker.quarantine import Quarantine
from tailrace_engine.worker.tracked_request import TrackedRequest
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.errors import RequestError, StartupError
from tailrace_shared.events import History, cancelled_event, error_event, expired, now_ms
from tailrace_shared.fleet import FEATURES
from tailrace_shared.telemetry.metrics import watch
from tailrace_shared.v1.events_pb2 import Event, Load, ModelCard, Request
from tailrace_shared.validation import check_request, check_token_ids

log = structlog.get_logger()

STALLED_SHARE = 0.25  # of --step-timeout


class EngineWorker:
    def __init__(
        self,
        bus: EngineBus,
        build: CoreFactory,
        draft: ModelCard,
        settings: EngineSettings,
        registry: CollectorRegistry | None = None,
        identify: Callable[[], Fingerprints] = lambda: Fingerprints("", {}),
    ) -> None:
        self._identify = identify
        self.card, self._report = draft, StepOutput([], 0, 0, 0)
        self.core = CoreProcess(build)
        self._bus, self._build, self._settings = bus, build, settings
        self._jobs: dict[bytes, TrackedRequest] = {}
        self._in_core: dict[int, TrackedRequest] = {}
        self._outside: dict[TrackedRequest, None] = {}
        self._quarantine = Quarantine(settings.max_num_seqs)
        self._tickets = itertools.count()
        self._core_is_up = False
        self._last_progress = 0.0
        registry, name = registry or CollectorRegistry(), draft.names[0] if draft.names else ""
        self._observer = EngineObserver(registry, name)
        for metric, about, read in (
            ("num_requests_running", "In the batch.", lambda: self.load.running),
            (
                "num_requests_waiting",
                "Here and in Kafka.",
                lambda: self.load.waiting + bus.backlog(),
            ),
            ("kv_cache_usage_perc", "From 0 to 1.", lambda: self.load.kv_cache_usage),
        ):
            watch(registry, f"vllm:{metric}", about, read, model_name=name)

    @property
    def silence(self) -> float:
        """Seconds for which the core has had work and finished no step."""
        return time.monotonic() - self._last_progress if self._in_core else 0

    def is_alive(self) -> bool:
        """False only if restarting a hung core has failed too."""
        return self.silence < 2 * self._settings.step_timeout

    @property
    def load(self) -> Load:
        running = min(self._report.running, len(self._in_core))
        return Load(
            running=running,
            waiting=len(self._jobs) - running,
            kv_cache_usage=self._report.kv_cache_usage,
            stalled=not self._core_is_up
            or self.silence > self._settings.step_timeout * STALLED_SHARE,
        )

    async def ready(self) -> EngineInfo:
        capacity = self._capacity = await self.core.ready()
        self.fingerprints = await asyncio.to_thread(self._identify)
        self.card = complete_card(self.card, capacity)
        self.card.fingerprint = self.fingerprints.base
        self.card.adapter_fingerprints.update(self.fingerprints.adapters)
        self.card.features.extend(FEATURES)
        self._core_is_up = True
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

    def start(self, request: Request, history: History) -> None:
        seconds_left = (request.deadline_ms - now_ms()) / 1000
        try:
            check_request(request, self.card)
            check_token_ids(history.tokens, self.card, "the output so far")
            if seconds_left <= 0:
                raise expired()
        except RequestError as error:
            self._bus.emit([error_event(request.id, error)])
            return
        expiry = asyncio.get_running_loop().call_later(
            seconds_left, lambda: self._end(error_event(request.id, expired()))
        )
        job = self._jobs[request.id] = TrackedRequest(
            request, expiry, history, Timeline(inherited=len(history.tokens))
        )
        if history.deaths or len(history.tokens) > len(request.generated):
            self._observer.failovers.inc()
        self._outside[job] = None
        self._screen(job)
        self._admit()

    def cancel(self, request_id: bytes) -> None:
        self._end(cancelled_event(request_id))

    def drop(self, request_id: bytes, status: int = 200) -> History | None:
        if not (job := self._jobs.get(request_id)):
            return None
        self._withdraw(job)
        self._forget(job, status)
        self._admit()
        return job.history

    def _end(self, final: Event) -> None:
        if self.drop(final.request_id, final.error.status):
            self._bus.emit([final])

    def _forget(self, job: TrackedRequest, status: int) -> None:
        self._observer.end(job.request, job.times, len(job.history.tokens), status)
        job.expiry.cancel()
        del self._jobs[job.request.id]
        self._outside.pop(job, None)
        self._quarantine.discharge(job)

    def _screen(self, job: TrackedRequest) -> None:
        try:
            self._quarantine.screen(job)
        except RequestError as error:
            log.error(
                "failed a request that kills cores",
                request_id=job.request.id[:8].hex(),
                trace_id=job.request.traceparent[3:35],
            )
            self._end(error_event(job.request.id, error))

    def _admit(self) -> None:
        """Give the core every job, or else one suspect alone."""
        if not self._core_is_up or self._quarantine.on_trial:
            return
        if not (suspect := self._quarantine.next_trial()):
            for job in list(self._outside):
                self._enter_core(job)
            return
        for job in list(self._in_core.values()):
            self._withdraw(job)

        def run_alone() -> None:
            if self._quarantine.on_trial is suspect and suspect in self._outside:
                self._enter_core(suspect)

        # On record first, in case it takes this whole process with it.
        self._bus.when_stored(suspect.history.fence(suspect.request.id, release=False), run_alone)

    def _enter_core(self, job: TrackedRequest) -> None:
        if not self._in_core:
            self._last_progress = time.monotonic()
        del self._outside[job]
        job.ticket = next(self._tickets)
        self._in_core[job.ticket] = job
        by_priority = self._settings.scheduling_policy == "priority"
        self.core.send(job.command(job.ticket, self.card.adapters, by_priority=by_priority))

    def _withdraw(self, job: TrackedRequest) -> None:
        if job.ticket is not None:
            self.core.send(AbortRequest(job.ticket))
            del self._in_core[job.ticket]
            job.ticket, self._outside[job] = None, None

    def _record(self, report: StepOutput) -> None:
        self._last_progress, self._report, now = time.monotonic(), report, time.time()
        for job in filter(None, map(self._in_core.get, report.started)):
            job.times.started = job.times.started or now - report.seconds
        self._observer.preemptions.inc(report.preemptions)
        self._observer.generated.inc(sum(len(output.tokens) for output in report.outputs))
        events: list[Event] = []
        for output in report.outputs:
            if not (owner := self._in_core.get(output.id)):
                continue
            events += owner.record(output)
            if output.tokens or output.finish:
                self._observer.output(owner.request, owner.times, output, now)
                self._quarantine.discharge(owner)
            if output.finish or output.error:
                del self._in_core[output.id]
                self._forget(owner, 400 if output.error else 200)
        self._bus.emit(events)
        self._admit()

    async def _replace_core(self) -> None:
        log.error("the core died; restarting it", status=self.core.kill(), requests=len(self._jobs))
        self._core_is_up, self._report = False, StepOutput([], 0, 0, 0)
        self._observer.restarts.inc()
        alone, self._quarantine.on_trial = self._quarantine.on_trial, None
        for job in list(self._in_core.values()):
            self._withdraw(job)
            job.history.deaths += 1
            job.history.deaths_alone += job is alone
            self._screen(job)
        self.core = CoreProcess(self._build, self._capacity)
        await self.core.ready()
        if await asyncio.to_thread(self._identify) != self.fingerprints:
            raise StartupError(
                "the weights changed on disk while the engine ran, so its requests cannot go on "
                "here: start it again"
            )
        self._core_is_up = True
        self._admit()

    async def _watch_progress(self) -> None:
        timeout = self._settings.step_timeout
        while True:
            await asyncio.sleep(timeout / 4)
            if self.silence > timeout:
                log.error("the core finished no step in time; killing it", step_timeout=timeout)
                self.core.kill()
