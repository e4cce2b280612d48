"""Holds one call's deltas from when their events arrive until an API reads them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Self

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.choice import OpenChoice
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.events import ABRUPT
from tailrace_shared.v1.events_pb2 import Event, Tokens

CLIENT_CLOSED_REQUEST = 499
MAX_UNREAD = 256
MAX_UNREAD_RESUMABLE = 16384


def cancelled() -> RequestError:
    return RequestError("the request was cancelled", status=CLIENT_CLOSED_REQUEST)


class Stream(ABC):
    """Yields lists of deltas, and raises RequestError after the last one if the call failed.

    The reader must `leave` it in the end, as a `with` block does.

    Events are decoded as they arrive, so a stop string ends its request however slow the reader
    is. Once MAX_UNREAD deltas wait, each new one is merged into the last of its choice, and
    nothing is lost. A resumable call's deltas must be the same for every reader, so they are
    never merged: a reader that falls too far behind is told to resume.

    A subclass says where the events come from. It passes each one to `receive`.
    """

    def __init__(self, bus: GatewayBus, call: Call, on_end: Callable[["Stream"], None]) -> None:
        self.call = call
        self.error: RequestError | None = None
        self.has_reader = True
        self.listeners: list[Callable[[Delta], None]] = []  # They see each delta as it is made.
        self._bus = bus
        self._on_end = on_end
        self._resumable = call.resumable
        self._fingerprint = ""  # of the weights that made the output so far
        self._open_choices = {
            request.id: OpenChoice(call, index) for index, request in enumerate(call.requests)
        }
        self._unread: list[Delta] = []
        self._last_unread: dict[int, Delta] = {}  # by choice index
        self._score_copies = Tokens().scores
        self._changed = asyncio.Event()

    @property
    def id(self) -> str | None:
        """What a client resumes it by."""
        return self.call.stream_id if self.call.resumable else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        deltas = await self._take_unread()
        if not deltas:
            raise StopAsyncIteration
        if self._score_copies:
            # Start a new buffer, so that the old one is freed with the deltas that use it.
            self._score_copies = Tokens().scores
        return deltas

    async def collect(
        self, on_deltas: Callable[[list[Delta]], Awaitable[None]] | None = None
    ) -> list[Delta]:
        """Read to the end, and return each choice's deltas joined into one, in index order."""
        choices = [Delta(index) for index in range(len(self.call.requests))]
        while deltas := await self._take_unread():
            for delta in deltas:
                choices[delta.index].extend(delta)
            if on_deltas:
                await on_deltas(deltas)
        return choices

    def leave(self, error: RequestError | None = None) -> None:
        """Stop reading. A resumable call runs on without a reader, and any other is cancelled."""
        if not self._resumable:
            self.close(error)
        elif self._open_choices and self.has_reader:
            self.has_reader = False
            self.error = error or cancelled()
            self._changed.set()

    def refuse(self, error: RequestError) -> None:
        """End a stream whose client is about to get an error instead, and never its id."""
        self.close(error)

    def close(self, error: RequestError | None = None) -> None:
        """Cancel every choice that still runs, even if the call is resumable."""
        if not self._open_choices:
            return
        error = error or cancelled()
        self.error = self.error or error
        while self._open_choices:
            _, choice = self._open_choices.popitem()
            self._bus.cancel(choice.request, error.message)
        self._end()

    def receive(self, event: Event) -> None:
        """Take one event from the bus. Repeats, and events of other calls, are ignored."""
        choice = self._open_choices.get(event.request_id)
        if not choice or not choice.fold.accept(event):
            return
        finish = event.finish
        if finish in ABRUPT:
            self._fail(error_of(event))
            return
        if event.fingerprint and not self._has_same_weights(event.fingerprint):
            self.close(UnavailableError("an engine with other weights took over this answer"))
            return
        delta = choice.decode(event)
        if not delta:
            return
        for listener in self.listeners:
            listener(delta)
        if self.has_reader:
            self._queue(delta)
        if delta.finish_reason:
            del self._open_choices[event.request_id]
            if not finish:
                self._bus.cancel(choice.request, "a stop string matched")
            if not self._open_choices:
                self._end()

    @abstractmethod
    def _fail(self, error: RequestError) -> None:
        """Handle an event that ends a request with an error or a cancel."""

    @abstractmethod
    def _detach(self) -> None:
        """Stop receiving events."""

    async def _take_unread(self) -> list[Delta]:
        """Wait for deltas. An empty list means that the call has ended well."""
        while self._open_choices and self.has_reader and not self._unread:
            self._changed.clear()
            await self._changed.wait()
        deltas = self._unread
        if not deltas and self.error:
            raise self.error
        self._unread = []
        self._last_unread = {}
        return deltas

    def _queue(self, delta: Delta) -> None:
        if delta.scores:
            # A score keeps its whole event in memory, many times its own size. A copy does not.
            self._score_copies.extend(delta.scores)
            delta.scores = self._score_copies[-len(delta.scores) :]
        if self._resumable and len(self._unread) >= MAX_UNREAD_RESUMABLE:
            self.leave(UnavailableError("the client fell too far behind; resume the stream"))
        elif len(self._unread) >= MAX_UNREAD and delta.index in self._last_unread:
            self._last_unread[delta.index].extend(delta)
        else:
            self._unread.append(delta)
            if not self._resumable:
                self._last_unread[delta.index] = delta
        self._changed.set()

    def _end(self) -> None:
        self._detach()
        self._changed.set()
        self._on_end(self)

    def _has_same_weights(self, fingerprint: str) -> bool:
        self._fingerprint = self._fingerprint or fingerprint
        return fingerprint == self._fingerprint


def error_of(event: Event) -> RequestError:
    if not event.HasField("error"):
        return cancelled()
    error = event.error
    status = error.status if 400 <= error.status < 600 else HTTPStatus.INTERNAL_SERVER_ERROR
    cause, _, _ = error.message.partition(": ")  # What follows may quote a grammar.
    return RequestError(error.message, error.param or None, status, cause=cause)
