"""The bus of a gateway and engines that share one event loop."""

import asyncio
from collections.abc import Sequence

from tailrace_shared.bus.interface import Sink, Worker
from tailrace_shared.errors import UnavailableError
from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Request


class MemoryBus:
    """Both ends at once, with one engine for each model."""

    def __init__(self) -> None:
        self._workers: dict[str, Worker] = {}
        self._sinks: dict[bytes, Sink] = {}

    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        worker = self._worker(model_key)
        return [EngineStatus(engine_id="embedded", card=worker.card, load=worker.load)]

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> None:
        worker = self._worker(model_key)
        self._sinks.update((request.id, sink) for request in requests)
        for request in requests:
            worker.start(request)

    def cancel(self, request: Request, reason: str) -> None:
        # Not at once: a sink may cancel while the worker is in the middle of emitting.
        for worker in self._workers.values():
            asyncio.get_running_loop().call_soon(worker.cancel, request.id)

    def release(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._sinks.pop(request.id, None)

    async def serve(self, worker: Worker) -> None:
        self._workers[worker.card.key] = worker
        try:
            await asyncio.Future()
        finally:
            del self._workers[worker.card.key]

    def emit(self, events: Sequence[Event]) -> None:
        for event in events:
            if sink := self._sinks.get(event.request_id):
                sink(event)

    def _worker(self, model_key: str) -> Worker:
        if model_key not in self._workers:
            raise UnavailableError(f"no engine is serving {model_key}")
        return self._workers[model_key]
