"""The two ends of a bus, and what each side may rely on.

A *request* is one sequence to generate or embed. A *call* is the requests that one API call makes,
one for each prompt and choice. An engine answers a request with *events*, and the last of them,
the *final event*, has `finish` set.

Every bus promises, and tests/shared/bus/test_contract.py checks:
- A request that `submit` accepted ends with one final event: an answer, a cancel or an error. If
  no engine is up, that event may never come, so the gateway has to watch the deadline too.
- A request's events arrive in the order in which they were stored. After a retry or a failover
  they include repeats, and the events of an engine that has lost the request. `events.Fold` drops
  both; a reader that does not use it would repeat tokens, or splice two answers together.
- The cancel of an accepted request takes effect, even if it reaches the engine first.

Everything here runs on one event loop, and nothing is thread-safe. No callback may block or raise.
On Kafka, a blocked loop sends no heartbeats, so the service's work is given to others.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Protocol

from tailrace_shared.events import History
from tailrace_shared.v1.events_pb2 import EngineStatus, Event, Load, ModelCard, Position, Request

Sink = Callable[[Event], None]  # receives each event of a call


class GatewayBus(Protocol):
    def engines(self, model_key: str) -> Sequence[EngineStatus]:
        """The model's live engines. Raises UnavailableError, with the cause, if there are none."""

    async def submit(self, model_key: str, requests: Sequence[Request], sink: Sink) -> Position:
        """Send one call's requests. Once all are accepted, return the position of the first.

        Each request needs an id that was never used before. The bus may set its `reply` and its
        `fingerprint`. `sink` gets the events until `release`, and may get some before this returns.
        An error event with the status 410 means that the bus lost the request's records; the caller
        may then submit a new request that goes on from the tokens that it has.

        Raises RequestError if the call was not accepted. Some of its requests may run all the same,
        so the caller should cancel them.
        """

    def cancel(self, request: Request, reason: str) -> None:
        """Ask the engine to end a request. More tokens may arrive before its final event."""

    def release(self, requests: Sequence[Request]) -> None:
        """Stop passing a call's events to its sink. This does not cancel the requests.

        Call it after every `submit`, even one that failed. Otherwise the call's memory and its
        reply topic are never freed.
        """

    async def lookup(self, position: Position) -> Request:
        """The first request of the resumable call that `submit` put at this position.

        A call is resumable if its first request has a `context`. Raises RequestError if there is no
        such call (404), if its records have expired (410), or if the bus is down (503).
        """

    def replay(self, request: Request) -> AsyncGenerator[Sequence[Event], None]:
        """Yield the events of a call that `lookup` found: the stored ones, and then new ones.

        A batch may be empty, or include the events of other calls. The generator reads only as fast
        as it is consumed. It does not end at a final event, but only once it has caught up after
        the request's deadline, so the caller must close it.
        """


class Worker(Protocol):
    """What a bus needs of the engine behind it."""

    card: ModelCard

    @property
    def load(self) -> Load: ...

    def start(self, request: Request, history: History) -> None:
        """Run a request, going on from the tokens in `history`.

        Unless the request is dropped, the worker must emit one final event for it, even if it is
        invalid. Otherwise it stays open on the bus. The `start` of each event must be the number of
        tokens before it, counting those in `history`, or readers drop the event.
        """

    def drop(self, request_id: bytes) -> History | None:
        """Stop a request and emit nothing more for it, because another engine will go on with it.

        Returns its history so far, or None if the worker does not have the request.
        """

    def cancel(self, request_id: bytes) -> None:
        """End a request with a final event. An unknown id is ignored."""


class EngineBus(Protocol):
    async def serve(self, worker: Worker) -> None:
        """Announce the worker to the gateways and bring it requests, until this is cancelled.

        On Kafka, its unfinished requests then go to other engines.
        """

    def backlog(self) -> int:
        """How many requests wait for this engine and have not been given to its worker yet."""

    def emit(self, events: Sequence[Event]) -> None:
        """Send one step's events without waiting. The caller must not change them afterwards."""

    def offer(self, worker: Worker, request: Request, *, was_running: bool) -> None:
        """The worker's core is down, so move the request to a healthy engine if there is one.

        If so, the bus calls `worker.drop` before this returns. It may `start` the request again.
        `was_running` says whether the core's death counts against the request.
        """

    def when_stored(self, event: Event, then: Callable[[], None]) -> None:
        """Send an event that is not final, and call `then` once a later owner would see it.

        `then` is never called before this returns. If the request has left this engine, it may not
        be called at all.
        """
