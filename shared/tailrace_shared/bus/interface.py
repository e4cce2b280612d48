"""The two ends of a bus."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Load, ModelCard, Request

# Called on the event loop for each event, in the log's order. It must neither block nor raise.
Sink = Callable[[Event], None]


class GatewayBus(Protocol):
    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        """The model's live engines. Raises UnavailableError, with the cause, if there are none."""

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> None:
        """Return once one call's requests are accepted, or raise UnavailableError.

        `sink` gets their events until `release`, perhaps with repeats: it must fold them.
        """

    def cancel(self, request: Request, reason: str) -> None: ...

    def release(self, requests: Sequence[Request]) -> None:
        """Stop listening to a call, whether or not it was accepted."""


class Worker(Protocol):
    """What a bus needs of the engine behind it."""

    card: ModelCard
    load: Load

    def start(self, request: Request) -> None: ...

    def cancel(self, request_id: bytes) -> None:
        """End a request with a final event. An unknown id is ignored."""


class EngineBus(Protocol):
    async def serve(self, worker: Worker) -> None:
        """Announce the worker and bring it requests, until cancelled."""

    def emit(self, events: Sequence[Event]) -> None:
        """Send one step's events, without waiting."""
