"""The bus of a gateway and engines that share one event loop."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field

from tailrace_shared.bus.interface import Sink, Worker
from tailrace_shared.errors import ExpiredStreamError, UnavailableError, UnknownStreamError
from tailrace_shared.events import History, now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Position, Request

REPLAY_BATCH = 256


@dataclass(slots=True)
class CallLog:
    """The events of a resumable call."""

    offset: int
    requests: Sequence[Request]
    events: list[Event] = field(default_factory=list)
    grew: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryBus:
    """Both ends at once, with one engine for each model."""

    def __init__(self, lifetime: LifetimeSettings) -> None:
        self.serving = asyncio.Event()
        self._resume_window = lifetime.resume_window
        self._workers: dict[str, Worker] = {}
        self._sinks: dict[bytes, Sink] = {}
        self._topic = f"memory-{os.urandom(4).hex()}"  # tells this run's streams from earlier ones
        self._calls = 0
        self._log_at: dict[int, CallLog] = {}
        self._log_of: dict[bytes, CallLog] = {}

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        worker = self._worker(model_key)
        return [EngineStatus(engine_id="embedded", card=worker.card, load=worker.load)]

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        worker = self._worker(model_key)
        position = Position(topic=self._topic, offset=self._calls)
        self._calls += 1
        if requests[0].context:
            log = self._log_at[position.offset] = CallLog(position.offset, requests)
            self._log_of.update((request.id, log) for request in requests)
        self._sinks.update((request.id, sink) for request in requests)
        for request in requests:
            worker.start(request, History())
        return position

    def cancel(self, request: Request, reason: str) -> None:
        # Not at once: a sink may cancel while the worker is in the middle of emitting.
        for worker in self._workers.values():
            asyncio.get_running_loop().call_soon(worker.cancel, request.id)

    def release(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._sinks.pop(request.id, None)
        if log := self._log_of.get(requests[0].id):
            asyncio.get_running_loop().call_later(self._resume_window, self._forget, log)

    async def lookup(self, position: Position) -> Request:
        if position.topic == self._topic:
            if log := self._log_at.get(position.offset):
                return log.requests[0]
            if position.offset >= self._calls:
                raise UnknownStreamError
        raise ExpiredStreamError if position.topic.startswith("memory-") else UnknownStreamError

    async def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        if not (log := self._log_of.get(request.id)):
            raise ExpiredStreamError
        done = 0
        while done < len(log.events) or now_ms() < request.deadline_ms:
            if events := log.events[done : done + REPLAY_BATCH]:
                done += len(events)
                yield events
                continue
            log.grew.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout((request.deadline_ms - now_ms()) / 1000):
                    await log.grew.wait()

    async def serve(self, worker: Worker) -> None:
        self._workers[worker.card.key] = worker
        self.serving.set()
        try:
            await asyncio.Future()
        finally:
            del self._workers[worker.card.key]

    def backlog(self) -> int:
        return 0

    def emit(self, events: Sequence[Event]) -> None:
        for event in events:
            request_id = event.request_id
            if log := self._log_of.get(request_id):
                log.events.append(event)
                log.grew.set()
            if sink := self._sinks.get(request_id):
                sink(event)

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        self.emit([event])
        asyncio.get_running_loop().call_soon(then)

    def _worker(self, model_key: str) -> Worker:
        if model_key not in self._workers:
            raise UnavailableError(f"no engine is serving {model_key}")
        return self._workers[model_key]

    def _forget(self, log: CallLog) -> None:
        self._log_at.pop(log.offset, None)
        for request in log.requests:
            self._log_of.pop(request.id, None)
