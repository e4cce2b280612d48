"""The bus of a gateway and engines that share one event loop."""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from tailrace_shared.bus.balancer import Balancer
from tailrace_shared.bus.interface import Sink, Worker
from tailrace_shared.errors import (
    ExpiredStreamError,
    RequestError,
    UnavailableError,
    UnknownStreamError,
)
from tailrace_shared.events import History, now_ms
from tailrace_shared.fleet import fingerprint_for, shortfall
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Position, Request

EVENTS_PER_REPLAY_BATCH = 256
# The memory that a call, a request and an event take, in addition to their serialized bytes.
CALL_BYTES = 4096
REQUEST_BYTES = 128
EVENT_BYTES = 56


@dataclass(slots=True)
class CallLog:
    """The events of a resumable call. They are serialized, as each object takes a kilobyte."""

    offset: int
    first_request: bytes
    request_ids: list[bytes]
    num_bytes: int = 0
    is_evicted: bool = False
    expiry: asyncio.TimerHandle | None = None  # set once the call has ended
    events: list[bytes] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryBus:
    """Implements both `GatewayBus` and `EngineBus`, for any number of engines."""

    def __init__(self, lifetime: LifetimeSettings) -> None:
        self.serving = asyncio.Event()
        self._resume_window = lifetime.resume_window
        self._max_resume_bytes = lifetime.max_resume_bytes
        self._workers: dict[str, dict[str, Worker]] = {}  # by model key, and then by engine id
        self._balancer = Balancer()
        self._sinks: dict[bytes, Sink] = {}
        self._topic = f"memory-{os.urandom(4).hex()}"  # tells this run's streams from earlier ones
        self._num_calls = 0
        self._log_by_offset: dict[int, CallLog] = {}
        self._log_by_request_id: dict[bytes, CallLog] = {}
        self._ended = OrderedDict[int, CallLog]()  # in the order that they ended
        self._log_bytes = 0

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        return [
            EngineStatus(engine_id=engine_id, card=worker.card, load=worker.load)
            for engine_id, worker in self._workers_of(model_key).items()
        ]

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        workers = self._workers_of(model_key)
        position = Position(topic=self._topic, offset=self._num_calls)
        self._num_calls += 1
        if requests[0].context:
            self._open_log(position.offset, requests)
        self._sinks.update((request.id, sink) for request in requests)
        for request in requests:
            self._choose(workers, request).start(request, History.of(request))
        return position

    def cancel(self, request: Request, reason: str) -> None:
        # This is deferred because a sink may cancel while the worker is still emitting.
        for workers in self._workers.values():
            for worker in workers.values():
                asyncio.get_running_loop().call_soon(worker.cancel, request.id)

    def release(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._sinks.pop(request.id, None)
        log = self._log_by_request_id.get(requests[0].id)
        if log and not log.expiry:
            loop = asyncio.get_running_loop()
            log.expiry = loop.call_later(self._resume_window, self._forget, log)
            self._ended[log.offset] = log

    async def lookup(self, position: Position) -> Request:
        if position.topic == self._topic:
            if position.offset in self._log_by_offset:
                return Request.FromString(self._log_by_offset[position.offset].first_request)
            if position.offset >= self._num_calls:
                raise UnknownStreamError
        if position.topic.startswith("memory-"):  # of this run or an earlier one
            raise ExpiredStreamError
        raise UnknownStreamError

    async def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        log = self._log_by_request_id.get(request.id)
        if log is None:
            raise ExpiredStreamError
        num_read = 0
        while log.is_evicted or num_read < len(log.events) or now_ms() < request.deadline_ms:
            if log.is_evicted:
                raise RequestError(
                    "the stream was dropped to make room for others (--max-resume-bytes)",
                    status=HTTPStatus.GONE,
                )
            events = log.events[num_read : num_read + EVENTS_PER_REPLAY_BATCH]
            if events:
                num_read += len(events)
                yield [Event.FromString(event) for event in events]
                continue
            log.changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout((request.deadline_ms - now_ms()) / 1000):
                    await log.changed.wait()

    async def serve(self, worker: Worker) -> None:
        workers = self._workers.setdefault(worker.card.key, {})
        engine_id = f"embedded-{len(workers)}" if workers else "embedded"
        workers[engine_id] = worker
        self.serving.set()
        try:
            await asyncio.Future()
        finally:
            del workers[engine_id]

    def backlog(self) -> int:
        return 0

    def emit(self, events: Sequence[Event]) -> None:
        for event in events:
            request_id = event.request_id
            log = self._log_by_request_id.get(request_id)
            if log:
                log.events.append(event.SerializeToString())
                log.changed.set()
                self._add_bytes(log, EVENT_BYTES + len(log.events[-1]))
            sink = self._sinks.get(request_id)
            if sink:
                sink(event)

    def offer(self, worker: Worker, request: Request, *, was_running: bool) -> None:
        fingerprint = fingerprint_for(request, worker.card)
        healthy = {
            name: each
            for name, each in self._workers.get(worker.card.key, {}).items()
            if not (each.load.stalled or shortfall(request, each.card, fingerprint))
        }
        history = worker.drop(request.id) if healthy else None
        if history:
            self._choose(healthy, request).start(request, history)

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        self.emit([event])
        asyncio.get_running_loop().call_soon(then)

    def _workers_of(self, model_key: str) -> dict[str, Worker]:
        if not self._workers.get(model_key):
            raise UnavailableError(f"no engine is serving {model_key}")
        return self._workers[model_key]

    def _choose(self, workers: dict[str, Worker], request: Request) -> Worker:
        """If no engine can serve the request, any will do, to say why."""
        able = [name for name, each in workers.items() if not shortfall(request, each.card, "")]
        if len(able) < 2:
            return workers[next(iter(able or workers))]
        loads = {name: workers[name].load for name in able}
        progressing = [name for name in able if not loads[name].stalled]
        counts = {name: loads[name].running + loads[name].waiting for name in progressing or able}
        return workers[self._balancer.choose(counts, request)]

    def _open_log(self, offset: int, requests: Sequence[Request]) -> None:
        log = CallLog(
            offset,
            first_request=requests[0].SerializeToString(),
            request_ids=[request.id for request in requests],
        )
        self._log_by_offset[offset] = log
        self._log_by_request_id.update(dict.fromkeys(log.request_ids, log))
        self._add_bytes(log, CALL_BYTES + len(log.first_request) + REQUEST_BYTES * len(requests))

    def _add_bytes(self, log: CallLog, num_bytes: int) -> None:
        """Count a log's growth. Over the limit, evict the oldest ended call, else the largest."""
        log.num_bytes += num_bytes
        self._log_bytes += num_bytes
        while self._log_bytes > self._max_resume_bytes:
            if self._ended:
                self._evict(next(iter(self._ended.values())))
            else:
                self._evict(max(self._log_by_offset.values(), key=lambda each: each.num_bytes))

    def _evict(self, log: CallLog) -> None:
        """Forget a log and free its events, even if a replay is still reading them."""
        self._forget(log)
        log.is_evicted = True
        log.events.clear()
        log.changed.set()

    def _forget(self, log: CallLog) -> None:
        del self._log_by_offset[log.offset]
        self._ended.pop(log.offset, None)
        for request_id in log.request_ids:
            self._log_by_request_id.pop(request_id, None)
        self._log_bytes -= log.num_bytes
        if log.expiry:
            log.expiry.cancel()
