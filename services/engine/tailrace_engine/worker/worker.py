"""The worker stands between the bus and the core.

It keeps every request's tokens. So when the core dies or hangs, its requests go on at another
engine, or else in a new core, and their callers see only a delay.
"""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable, Container
from http import HTTPStatus

import structlog
from prometheus_client import CollectorRegistry

from tailrace_engine.core.main import CoreFactory
from tailrace_engine.core.process import Child
from tailrace_engine.fingerprint import Fingerprints
from tailrace_engine.messages import AbortRequest, CoreOutput, Drain, EngineInfo, StepOutput
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.adapters import AdapterTable
from tailrace_engine.worker.core_process import CoreProcess
from tailrace_engine.worker.metrics import EngineMetrics, Timeline
from tailrace_engine.worker.model_card import complete_card
from tailrace_engine.worker.quarantine import Quarantine
from tailrace_engine.worker.tracked_request import TrackedRequest
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.errors import RequestError, StartupError, UnavailableError
from tailrace_shared.events import History, cancelled_event, error_event, expired, now_ms
from tailrace_shared.fleet import FEATURES, IMAGES
from tailrace_shared.v1.events_pb2 import Event, Load, ModelCard, Request
from tailrace_shared.validation import check_request, check_token_ids

log = structlog.get_logger()

STALLED_SHARE = 0.25  # of --step-timeout; a core that is silent for longer counts as stalled
DRAIN_SECONDS = 10
OFFER_INTERVAL_SECONDS = 0.1
NO_STEP = StepOutput([], running=0, waiting=0, kv_cache_usage=0)


class EngineWorker:
    def __init__(
        self,
        bus: EngineBus,
        build: CoreFactory,
        draft: ModelCard,
        settings: EngineSettings,
        registry: CollectorRegistry | None = None,
        read_fingerprints: Callable[[], Fingerprints] = lambda: Fingerprints("", {}),
        spare: Child | None = None,
    ) -> None:
        """The core starts to load at once. Await `ready`, then `run`, and always call `close`."""
        self.card = draft
        self.core = CoreProcess(build, spare=spare)
        self._bus = bus
        self._build = build
        self._settings = settings
        self._read_fingerprints = read_fingerprints
        # Each request is also in exactly one of the next two.
        self._requests: dict[bytes, TrackedRequest] = {}
        self._in_core: dict[int, TrackedRequest] = {}  # by core id
        self._held_back: dict[TrackedRequest, None] = {}  # an ordered set
        self._quarantine = Quarantine(settings.max_num_seqs)
        self._core_ids = itertools.count()
        self._core_is_up = False
        self._last_step = NO_STEP
        self._last_progress = 0.0
        model_name = draft.names[0] if draft.names else ""
        self._metrics = EngineMetrics(registry or CollectorRegistry(), model_name)
        self._metrics.watch_load(lambda: self.load)
        self._cache_generation = ""

    @property
    def silent_seconds(self) -> float:
        """The time for which the core has had work and has finished no step."""
        return time.monotonic() - self._last_progress if self._in_core else 0

    def is_alive(self) -> bool:
        """This is False only if the core has hung and restarting it has failed too."""
        return self.silent_seconds < 2 * self._settings.step_timeout

    @property
    def load(self) -> Load:
        running = min(self._last_step.running, len(self._in_core))
        is_slow = self.silent_seconds > self._settings.step_timeout * STALLED_SHARE
        return Load(
            **vars(self._metrics.totals),
            backlog=self._bus.backlog(),
            running=running,
            waiting=len(self._requests) - running,
            kv_cache_usage=self._last_step.kv_cache_usage,
            stalled=is_slow or not self._core_is_up,
        )

    async def ready(self) -> EngineInfo:
        """Wait for the model to load, and complete the model card."""
        self._info = await self.core.ready()
        self.fingerprints = await asyncio.to_thread(self._read_fingerprints)
        self.card = complete_card(self.card, self._info)
        self.card.fingerprint = self.fingerprints.base
        self.card.adapter_fingerprints.update(self.fingerprints.adapters)
        self.card.features.extend(FEATURES)
        if self._info.reads_images:
            self.card.features.append(IMAGES)
        self.adapters = AdapterTable(
            self.card, self._settings.adapters, self.fingerprints, lambda each: self.core.send(each)
        )
        self._metrics.describe_cache(self._info, self._settings)
        self._metrics.watch_adapters(
            self.card, lambda: ((each.request, each.timeline) for each in self._requests.values())
        )
        self._core_is_up = True
        return self._info

    async def run(self) -> None:
        """Serve until cancelled. Raise StartupError if a dead core cannot be replaced."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._bus.serve(self))
            tasks.create_task(self._kill_core_if_hung())
            while True:
                step = await self.core.receive()
                if step is None:
                    await self._replace_core()
                else:
                    self._record(step)

    async def drain(self) -> None:
        """Let the core finish its saves to the KV store. Call it between `run` and `close`."""
        if not (self._settings.kv_store and self._core_is_up):
            return
        self.core.send(Drain())
        try:
            async with asyncio.timeout(DRAIN_SECONDS):
                step = await self.core.receive()
                while step and not step.is_drained:
                    step = await self.core.receive()
        except TimeoutError:
            log.warning("stopped before the KV store had saved all its entries")

    def close(self) -> None:
        self.core.kill()
        for tracked in self._requests.values():
            tracked.expiry.cancel()

    def reset_prefix_cache(self) -> None:
        """Later requests find none of the blocks that are cached now, which are then evicted."""
        self._cache_generation = secrets.token_hex(8)  # a count would repeat after a restart

    def start(self, request: Request, history: History) -> None:
        """Take a request from the bus. It is checked again, so that a bad one fails alone."""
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
        timeline = Timeline(num_inherited_tokens=len(history.tokens))
        tracked = TrackedRequest(request, expiry, history, timeline)
        if request.adapter:
            tracked.adapter = self.adapters.hold(request.adapter)
        self._requests[request.id] = tracked
        self._held_back[tracked] = None
        if history.deaths or len(history.tokens) > len(request.generated):
            self._metrics.totals.failovers += 1
        self._screen(tracked)
        self._feed_core()

    def cancel(self, request_id: bytes) -> None:
        self._end(cancelled_event(request_id))

    def drop(self, request_id: bytes, status: int = HTTPStatus.OK.value) -> History | None:
        """Stop a request without an event. Return its history, or None if it is not here."""
        tracked = self._requests.get(request_id)
        if tracked is None:
            return None
        self._withdraw(tracked)
        self._forget(tracked, status)
        self._feed_core()
        return tracked.history

    def _end(self, final: Event) -> None:
        if self.drop(final.request_id, final.error.status):
            self._bus.emit([final])

    def _forget(self, tracked: TrackedRequest, status: int) -> None:
        self._metrics.on_end(tracked.request, tracked.timeline, len(tracked.history.tokens), status)
        tracked.expiry.cancel()
        del self._requests[tracked.request.id]
        self._held_back.pop(tracked, None)
        self._quarantine.clear(tracked)
        if tracked.adapter:
            self.adapters.release(tracked.adapter)

    def _screen(self, tracked: TrackedRequest) -> None:
        try:
            self._quarantine.screen(tracked)
        except RequestError as error:
            log.error(
                "failed a request that kills cores",
                request_id=tracked.request.id[:8].hex(),
                trace_id=tracked.request.traceparent[3:35],
            )
            self._end(error_event(tracked.request.id, error))

    def _feed_core(self) -> None:
        """Give the core every request, or one suspect alone while there are suspects."""
        if not self._core_is_up or self._quarantine.running_alone:
            return
        suspect = self._quarantine.pick_next()
        if suspect is None:
            for tracked in list(self._held_back):
                self._send_to_core(tracked)
            return
        for tracked in list(self._in_core.values()):
            self._withdraw(tracked)

        def run_alone() -> None:
            if self._quarantine.running_alone is suspect and suspect in self._held_back:
                self._send_to_core(suspect)

        # The bus stores that it runs alone first, in case it kills this whole process.
        self._bus.when_stored(suspect.history.fence(suspect.request.id, release=False), run_alone)

    def _send_to_core(self, tracked: TrackedRequest) -> None:
        if not self._in_core:
            self._last_progress = time.monotonic()
        del self._held_back[tracked]
        tracked.core_id = next(self._core_ids)
        self._in_core[tracked.core_id] = tracked
        command = tracked.to_command(
            use_priority=self._settings.scheduling_policy == "priority",
            cache_generation=self._cache_generation,
            is_stored=self._settings.has_kv_store,
        )
        self.core.send(command)

    def _withdraw(self, tracked: TrackedRequest) -> None:
        if tracked.core_id is not None:
            self.core.send(AbortRequest(tracked.core_id))
            del self._in_core[tracked.core_id]
            tracked.core_id = None
            self._held_back[tracked] = None

    def _record(self, step: StepOutput) -> None:
        self._last_progress = time.monotonic()
        self._last_step = step
        self.adapters.on_results(step.adapter_results)
        now = time.time()
        for core_id in step.started:
            tracked = self._in_core.get(core_id)
            if tracked and not tracked.timeline.started:
                tracked.timeline.started = now - step.seconds
        self._metrics.preemptions.inc(step.preemptions)
        self._metrics.core_counts.update(step.counts)
        self._metrics.totals.generated_tokens += sum(len(each.tokens) for each in step.outputs)
        events: list[Event] = []
        for output in step.outputs:
            if output.id in self._in_core:  # or else it was withdrawn while the step ran
                events += self._record_output(output, now)
        self._bus.emit(events)
        self._feed_core()

    def _record_output(self, output: CoreOutput, now: float) -> list[Event]:
        tracked = self._in_core[output.id]
        events = list(tracked.record(output))
        if output.tokens or output.finish_reason:
            self._metrics.on_output(tracked.request, tracked.timeline, output, now)
            self._quarantine.clear(tracked)
        if output.finish_reason or output.error:
            del self._in_core[output.id]
            status = HTTPStatus.BAD_REQUEST if output.error else HTTPStatus.OK
            self._forget(tracked, status.value)
        return events

    async def _replace_core(self) -> None:
        status = self.core.kill()
        log.error("the core died; restarting it", status=status, requests=len(self._requests))
        self._core_is_up = False
        self._last_step = NO_STEP
        self._metrics.totals.core_restarts += 1
        self.adapters.on_core_died()
        ran_alone = self._quarantine.running_alone
        self._quarantine.running_alone = None
        were_running = list(self._in_core.values())
        for tracked in were_running:
            self._withdraw(tracked)
            tracked.history.deaths += 1
            if tracked is ran_alone:
                tracked.history.deaths_alone += 1
            self._screen(tracked)

        offers = asyncio.create_task(self._keep_offering(set(were_running)))
        try:
            await self._start_new_core()
        finally:
            offers.cancel()
        self._core_is_up = True
        self._feed_core()

    async def _keep_offering(self, were_running: Container[TrackedRequest]) -> None:
        """Suspects stay here, or they might kill every engine's core in turn.

        So does a request whose adapter was replaced, since the name now means other weights.
        """
        while True:
            for tracked in list(self._held_back):
                is_outdated = tracked.adapter and not self.adapters.is_current(tracked.adapter)
                if not is_outdated and tracked not in self._quarantine:
                    self._bus.offer(self, tracked.request, was_running=tracked in were_running)
            await asyncio.sleep(OFFER_INTERVAL_SECONDS)

    async def _start_new_core(self) -> None:
        self.core = CoreProcess(self._build, self._info)
        await self.core.ready()
        if await asyncio.to_thread(self._read_fingerprints) != self.fingerprints:
            raise StartupError(
                "the weights changed on disk while the engine ran, so its requests cannot go on "
                "here: start it again"
            )
        lost = await self.adapters.restore()
        for tracked in list(self._requests.values()):
            if tracked.adapter in lost:
                error = UnavailableError(
                    "the engine restarted, and the adapter's files had changed"
                )
                self._end(error_event(tracked.request.id, error))

    async def _kill_core_if_hung(self) -> None:
        timeout = self._settings.step_timeout
        while True:
            await asyncio.sleep(timeout / 4)
            if self.silent_seconds > timeout:
                log.error("the core finished no step in time; killing it", step_timeout=timeout)
                self.core.kill()
