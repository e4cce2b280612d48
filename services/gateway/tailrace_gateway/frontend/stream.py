"""One call's answer as it arrives."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.choice import ChoiceDecoder
from tailrace_gateway.frontend.delta import Delta
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.events import ABRUPT, Fold, expired
from tailrace_shared.v1.events_pb2 import Event, Request, Score

CLIENT_CLOSED_REQUEST = 499
MAX_UNREAD = 256
MAX_UNREAD_RESUMABLE = 16384


def cancelled() -> RequestError:
    return RequestError("the request was cancelled", status=CLIENT_CLOSED_REQUEST)


@dataclass(slots=True)
class OpenChoice:
    request: Request
    fold: Fold
    decoder: ChoiceDecoder
    prompt_scores: list[Score] = field(default_factory=list)

    def decode(self, event: Event) -> Delta | None:
        finish, tokens = event.finish, event.tokens
        if not (finish or tokens.ids):
            piece = event.prompt_scores
            self.prompt_scores += piece.scores[len(self.prompt_scores) - piece.start :]
            return None
        delta = self.decoder.feed(tokens.ids, last=bool(finish))
        delta.num_cached_tokens = tokens.num_cached_tokens
        if scores := tokens.scores:
            delta.scores = scores[: len(delta.token_ids)]
        if self.prompt_scores:
            delta.prompt_scores, self.prompt_scores = self.prompt_scores, []
        if finish:
            delta.embedding = event.embedding.values
        return delta


class Stream:
    """Yields lists of deltas. The reader must `leave` it in the end, as `with` does.

    Events are decoded as they come, so a stop string ends its request however slow the reader is.
    Past MAX_UNREAD deltas, new ones merge into their choice's last, and nothing is lost. A
    resumable stream's deltas must be the same for every reader, so it cuts a slow one off instead.
    """

    def __init__(self, bus: GatewayBus, call: Call, on_end: Callable[["Stream"], None]) -> None:
        self.call, self._bus, self._on_end = call, bus, on_end
        self.id: str | None = None  # if it is resumable
        self.has_reader = True
        self.on_delta: Callable[[Delta], None] | None = None
        self._open = {
            request.id: OpenChoice(
                request,
                Fold(),
                ChoiceDecoder(index, call.model.tokenizer, call.decoding, request.id),
            )
            for index, request in enumerate(call.requests)
        }
        self._unread: list[Delta] = []
        self._last_unread: dict[int, Delta] = {}
        self.error: RequestError | None = None
        self._news = asyncio.Event()
        self._resumable = call.resumable
        self._attach()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[Delta]:
        while self._open and self.has_reader and not self._unread:
            self._news.clear()
            await self._news.wait()
        if not self._unread:
            raise self.error or StopAsyncIteration
        deltas, self._unread, self._last_unread = self._unread, [], {}
        return deltas

    async def collect(self) -> list[Delta]:
        """Each choice's deltas joined, in the choices' order."""
        wholes = [Delta(index) for index in range(len(self.call.requests))]
        async for deltas in self:
            for delta in deltas:
                wholes[delta.index].extend(delta)
        return wholes

    def leave(self, error: RequestError | None = None) -> None:
        """The reader gets no more. Only a resumable call runs on without it."""
        if not self._resumable:
            self.close(error)
        elif self._open and self.has_reader:
            self.has_reader, self.error = False, error or cancelled()
            self._news.set()

    def close(self, error: RequestError | None = None) -> None:
        """Cancel whatever still runs."""
        if self._open:
            error = error or cancelled()
            self.error = self.error or error
            while self._open:
                self._bus.cancel(self._open.popitem()[1].request, error.message)
            self._end()

    def receive(self, event: Event) -> None:
        choice = self._open.get(event.request_id)
        if not choice or not choice.fold.accept(event):
            return
        finish = event.finish
        if finish in ABRUPT:
            self.close(failure(event))
            return
        if not (delta := choice.decode(event)):
            return
        if self.on_delta:
            self.on_delta(delta)
        if self.has_reader:
            self._queue(delta)
        if delta.finish_reason:
            del self._open[event.request_id]
            if not finish:
                self._bus.cancel(choice.request, "a stop string matched")
            if not self._open:
                self._end()

    def _queue(self, delta: Delta) -> None:
        if self._resumable and len(self._unread) >= MAX_UNREAD_RESUMABLE:
            self.leave(UnavailableError("the client fell too far behind; resume the stream"))
        elif len(self._unread) >= MAX_UNREAD and (last := self._last_unread.get(delta.index)):
            last.extend(delta)
        else:
            self._unread.append(delta)
            if not self._resumable:
                self._last_unread[delta.index] = delta
        self._news.set()

    def _end(self) -> None:
        self._detach()
        self._news.set()
        self._on_end(self)

    def _attach(self) -> None:
        loop = asyncio.get_running_loop()
        self._expiry = loop.call_later(self.call.timeout, self.close, expired())

    def _detach(self) -> None:
        self._expiry.cancel()
        self._bus.release(self.call.requests)


class ReplayedStream(Stream):
    """A resumable call read back from the bus, from its start and at its reader's pace."""

    async def __anext__(self) -> list[Delta]:
        deltas = await super().__anext__()
        self._room.set()
        return deltas

    def leave(self, error: RequestError | None = None) -> None:
        super().leave(error)
        self._end()

    def _attach(self) -> None:
        self._room = asyncio.Event()
        self._pump = asyncio.create_task(self._read())

    def _detach(self) -> None:
        if not self._pump.cancelling():
            self._pump.cancel()

    async def _read(self) -> None:
        error = RequestError("the stream could not be read", status=500)
        try:
            async with contextlib.aclosing(self._bus.replay(self.call.requests[0])) as batches:
                async for events in batches:
                    for event in events:
                        self.receive(event)
                        if len(self._unread) >= MAX_UNREAD:
                            self._room.clear()
                            await self._room.wait()
            error = expired()
        except RequestError as cause:
            error = cause
        finally:
            self.leave(error)


def failure(event: Event) -> RequestError:
    if not event.HasField("error"):
        return cancelled()
    error = event.error
    status = error.status if 400 <= error.status < 600 else HTTPStatus.INTERNAL_SERVER_ERROR
    return RequestError(error.message, error.param or None, status)
