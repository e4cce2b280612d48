"""The bus of a gateway and engines that share one event loop."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from tailrace_shared.bus.interface import Sink, Worker
from tailrace_shared.errors import (
    ExpiredStreamError,
    RequestError,
    UnavailableError,
    UnknownStreamError,
)
from tailrace_shared.events import History, now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Position, Request

REPLAY_BATCH = 256
# What each takes in memory, beside its serialized bytes.
CALL_BYTES = 4096
REQUEST_BYTES = 128
EVENT_BYTES = 56


@dataclass(slots=True)
class CallLog:
    """A resumable call. It is kept serialized, since a small message takes a kilobyte."""

    offset: int
    first_request: bytes
    request_ids: list[bytes]
    size: int = 0
    is_dropped: bool = False
    expiry: asyncio.TimerHandle | None = None  # set once the call has ended
    events: list[bytes] = field(default_factory=list)
    grew: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryBus:
    """Both ends at once, with one engine for each model."""

    def __init__(self, lifetime: LifetimeSettings) -> None:
        self.serving = asyncio.Event()
        self._resume_window = lifetime.resume_window
        self._max_resume_bytes = lifetime.max_resume_bytes
        self._workers: dict[str, Worker] = {}
        self._sinks: dict[bytes, Sink] = {}
        self._topic = f"memory-{os.urandom(4).hex()}"  # tells this run's streams from earlier ones
        self._calls = 0
        self._log_at: dict[int, CallLog] = {}
        self._log_of: dict[bytes, CallLog] = {}
        self._ended = OrderedDict[int, CallLog]()  # in the order that they ended
        self._log_bytes = 0

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        worker = self._worker(model_key)
        return [EngineStatus(engine_id="embedded", card=worker.card, load=worker.load)]

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        worker = self._worker(model_key)
        position = Position(topic=self._topic, offset=self._calls)
        self._calls += 1
        if requests[0].context:
            self._open_log(position.offset, requests)
        self._sinks.update((request.id, sink) for request in requests)
        for request in requests:
            worker.start(request, History.of(request))
        return position

    def cancel(self, request: Request, reason: str) -> None:
        # Not at once: a sink may cancel while the worker is in the middle of emitting.
        for worker in self._workers.values():
            asyncio.get_running_loop().call_soon(worker.cancel, request.id)

    def release(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._sinks.pop(request.id, None)
        log = self._log_of.get(requests[0].id)
        if log and not log.expiry:
            loop = asyncio.get_running_loop()
            log.expiry = loop.call_later(self._resume_window, self._forget, log)
            self._ended[log.offset] = log

    async def lookup(self, position: Position) -> Request:
        if position.topic == self._topic:
            if log := self._log_at.get(position.offset):
                return Request.FromString(log.first_request)
            if position.offset >= self._calls:
                raise UnknownStreamError
        raise ExpiredStreamError if position.topic.startswith("memory-") else UnknownStreamError

    async def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        if not (log := self._log_of.get(request.id)):
            raise ExpiredStreamError
        done = 0
        while log.is_dropped or done < len(log.events) or now_ms() < request.deadline_ms:
            if log.is_dropped:
                raise RequestError(
                    "the stream was dropped to make room for others (--max-resume-bytes)",
                    status=HTTPStatus.GONE,
                )
            if events := log.events[done : done + REPLAY_BATCH]:
                done += len(events)
                yield list(map(Event.FromString, events))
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
                log.events.append(event.SerializeToString())
                log.grew.set()
                self._grow(log, EVENT_BYTES + len(log.events[-1]))
            if sink := self._sinks.get(request_id):
                sink(event)

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        self.emit([event])
        asyncio.get_running_loop().call_soon(then)

    def _worker(self, model_key: str) -> Worker:
        if model_key not in self._workers:
            raise UnavailableError(f"no engine is serving {model_key}")
        return self._workers[model_key]

    def _open_log(self, offset: int, requests: Sequence[Request]) -> None:
        log = CallLog(offset, requests[0].SerializeToString(), [each.id for each in requests])
        self._log_at[offset] = log
        self._log_of.update(dict.fromkeys(log.request_ids, log))
        self._grow(log, CALL_BYTES + len(log.first_request) + REQUEST_BYTES * len(requests))

    def _grow(self, log: CallLog, size: int) -> None:
        """Makes room by dropping the calls that ended first, and then the largest that run."""
        log.size += size
        self._log_bytes += size
        while self._log_bytes > self._max_resume_bytes:
            if self._ended:
                self._drop(next(iter(self._ended.values())))
            else:
                self._drop(max(self._log_at.values(), key=lambda each: each.size))

    def _drop(self, log: CallLog) -> None:
        """A reader in the middle of it must not keep it in memory either."""
        self._forget(log)
        log.is_dropped = True
        log.events.clear()
        log.grew.set()

    def _forget(self, log: CallLog) -> None:
        del self._log_at[log.offset]
        self._ended.pop(log.offset, None)
        for request_id in log.request_ids:
            self._log_of.pop(request_id, None)
        self._log_bytes -= log.size
        if log.expiry:
            log.expiry.cancel()
