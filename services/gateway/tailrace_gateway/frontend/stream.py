"""One call's answer as it arrives."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.choice import ChoiceDecoder, Delta
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import RequestError
from tailrace_shared.events import ABRUPT, Fold, expired
from tailrace_shared.v1.events_pb2 import Event, Request

CLIENT_CLOSED_REQUEST = 499
MAX_UNREAD = 256


def cancelled() -> RequestError:
    return RequestError("the request was cancelled", status=CLIENT_CLOSED_REQUEST)


@dataclass(slots=True)
class OpenChoice:
    request: Request
    fold: Fold
    decoder: ChoiceDecoder


class Stream:
    """Yields lists of deltas. The reader must `close` it; that cancels whatever still runs.

    Events are decoded as they come, so a stop string ends its request however slow the reader is.
    Past MAX_UNREAD deltas, new ones merge into their choice's last, and nothing is lost.
    """

    def __init__(self, bus: GatewayBus, call: Call, on_end: Callable[["Stream"], None]) -> None:
        self.call, self._bus, self._on_end = call, bus, on_end
        self._open = {
            request.id: OpenChoice(
                request, Fold(), ChoiceDecoder(index, call.model.tokenizer, call.decoding)
            )
            for index, request in enumerate(call.requests)
        }
        self._unread: list[Delta] = []
        self._last_unread: dict[int, Delta] = {}
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._expiry = asyncio.get_running_loop().call_later(call.timeout, self.close, expired())

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[Delta]:
        while self._open and not self._unread:
            self._news.clear()
            await self._news.wait()
        if not self._unread:
            raise self._error or StopAsyncIteration
        deltas, self._unread, self._last_unread = self._unread, [], {}
        return deltas

    async def collect(self) -> list[Delta]:
        """Each choice's deltas joined, in the choices' order."""
        wholes = [Delta(index) for index in range(len(self.call.requests))]
        async for deltas in self:
            for delta in deltas:
                wholes[delta.index].extend(delta)
        return wholes

    def close(self, error: RequestError | None = None) -> None:
        if self._open:
            self._error = error or cancelled()
            while self._open:
                self._bus.cancel(self._open.popitem()[1].request, self._error.message)
            self._end()

    def receive(self, event: Event) -> None:
        choice = self._open.get(event.request_id)
        if not choice or not choice.fold.accept(event):
            return
        finish, tokens = event.finish, event.tokens
        if finish in ABRUPT:
            self.close(failure(event))
            return
        if not (finish or tokens.ids):
            return
        delta = choice.decoder.feed(tokens.ids, last=bool(finish))
        delta.num_cached_tokens = tokens.num_cached_tokens
        self._queue(delta)
        if delta.finish_reason:
            del self._open[event.request_id]
            if not finish:
                self._bus.cancel(choice.request, "a stop string matched")
            if not self._open:
                self._end()

    def _queue(self, delta: Delta) -> None:
        if len(self._unread) >= MAX_UNREAD and (last := self._last_unread.get(delta.index)):
            last.extend(delta)
        else:
            self._unread.append(delta)
            self._last_unread[delta.index] = delta
        self._news.set()

    def _end(self) -> None:
        self._expiry.cancel()
        self._bus.release(self.call.requests)
        self._news.set()
        self._on_end(self)


def failure(event: Event) -> RequestError:
    if not event.HasField("error"):
        return cancelled()
    error = event.error
    status = error.status if 400 <= error.status < 600 else HTTPStatus.INTERNAL_SERVER_ERROR
    return RequestError(error.message, error.param or None, status)
