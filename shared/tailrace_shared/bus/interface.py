"""The two ends of a bus."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from tailrace_shared.events import History
from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Load, ModelCard, Position, Request

# Called on the event loop for each event, in the log's order. It must neither block nor raise.
Sink = Callable[[Event], None]


class GatewayBus(Protocol):
    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        """The model's live engines. Raises UnavailableError, with the cause, if there are none."""

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        """Once one call's requests are accepted, return where the first is. Or raise RequestError.

        `sink` gets their events until `release`, perhaps with repeats: it must fold them. An
        error with the status 410 says that the bus lost their records, and new requests may go on.
        """

    def cancel(self, request: Request, reason: str) -> None: ...

    def release(self, requests: Sequence[Request]) -> None:
        """Stop listening to a call, whether or not it was accepted."""

    async def lookup(self, position: Position) -> Request:
        """The first request of a resumable call. Raises RequestError if it cannot be replayed."""

    def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        """The events of a call that was looked up, and perhaps of others, old and then new.

        Reads only as fast as it is asked to, and ends once it has caught up past the deadline.
        """


class Worker(Protocol):
    """What a bus needs of the engine behind it."""

    card: ModelCard

    @property
    def load(self) -> Load: ...

    def start(self, request: Request, history: History) -> None: ...

    def drop(self, request_id: bytes) -> History | None:
        """Forget a request with no final event, because another engine will go on with it."""

    def cancel(self, request_id: bytes) -> None:
        """End a request with a final event. An unknown id is ignored."""


class EngineBus(Protocol):
    async def serve(self, worker: Worker) -> None:
        """Announce the worker and bring it requests, until cancelled. Then hand them over."""

    def backlog(self) -> int:
        """Requests that wait for this engine, and that it has not been given yet."""

    def emit(self, events: Sequence[Event]) -> None:
        """Send one step's events, without waiting."""

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        """Send an event, and call `then` once it would outlive this process's death."""
