"""One call's answer as it arrives."""

import asyncio
import contextlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.continuation import continuation
from tailrace_gateway.frontend.output.delta import Delta, Wholes
from tailrace_gateway.frontend.output.detokenizer import Detokenizer
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.events import ABRUPT, Fold, expired, now_ms
from tailrace_shared.v1.events_pb2 import Event, Request, Score

CLIENT_CLOSED_REQUEST = 499
MAX_UNREAD = 256
MAX_UNREAD_RESUMABLE = 16384
RESEND_PAUSES = 0.1, 0.2, 0.5, *[1.0] * 30  # seconds before each try


def cancelled() -> RequestError:
    return RequestError("the request was cancelled", status=CLIENT_CLOSED_REQUEST)


@dataclass(slots=True)
class OpenChoice:
    request: Request
    fold: Fold
    decoder: Detokenizer
    prompt_scores: list[Score] = field(default_factory=list)
    tokens: "array[int]" = field(default_factory=lambda: array("i"))

    def decode(self, event: Event) -> Delta | None:
        finish, tokens = event.finish, event.tokens
        if not (finish or tokens.ids):
            piece = event.prompt_scores
            self.prompt_scores += piece.scores[len(self.prompt_scores) - piece.start :]
            return None
        delta = self.decoder.feed(tokens.ids, last=bool(finish))
        self.tokens.extend(delta.token_ids)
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

    If the bus loses the call's records, or a job's time runs out, new requests go on from the
    tokens that have arrived.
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
                Detokenizer(index, call.model.tokenizer, call.decoding, request.id),
            )
            for index, request in enumerate(call.requests)
        }
        self._unread: list[Delta] = []
        self._last_unread: dict[int, Delta] = {}
        self.error: RequestError | None = None
        self._news = asyncio.Event()
        self._resumable = call.resumable
        self._fingerprint = ""  # of the weights that made its output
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
        wholes = Wholes(len(self.call.requests))
        async for deltas in self:
            wholes.add(deltas)
        return wholes.choices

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
            self._fail(failure(event))
            return
        if event.fingerprint and not self._has_same_weights(event.fingerprint):
            self.close(UnavailableError("an engine with other weights took over this answer"))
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

    def _has_same_weights(self, fingerprint: str) -> bool:
        self._fingerprint = self._fingerprint or fingerprint
        return fingerprint == self._fingerprint

    def _attach(self) -> None:
        self._sent: Sequence[Request] = self.call.requests
        self._resending: asyncio.Task[None] | None = None
        self._set_expiry()

    def _set_expiry(self) -> None:
        loop = asyncio.get_running_loop()
        self._expiry = loop.call_later(self.call.timeout, self._fail, expired())

    def _detach(self) -> None:
        self._expiry.cancel()
        if self._resending:
            self._resending.cancel()
        self._release()

    def _release(self) -> None:
        if self._sent:
            self._bus.release(self._sent)
        self._sent = ()

    def _fail(self, error: RequestError) -> None:
        is_job = self.call.requests[0].is_job
        is_lost = error.status == HTTPStatus.GONE and self.has_reader
        if not (is_lost or (is_job and error.status == HTTPStatus.GATEWAY_TIMEOUT)):
            self.close(error)
            return
        if self._resending:
            self._resending.cancel()
        if is_job:
            self._expiry.cancel()
        self._resumable = False  # no other gateway could find the new requests
        self._withdraw(error)
        self._resending = asyncio.create_task(self._resend(error, renew=is_job))

    def _withdraw(self, error: RequestError) -> None:
        for choice in self._open.values() if self._sent else ():
            self._bus.cancel(choice.request, error.message)
        self._release()

    async def _resend(self, error: RequestError, *, renew: bool) -> None:
        deadline_ms = self.call.requests[0].deadline_ms
        for pause in RESEND_PAUSES:
            await asyncio.sleep(pause)
            if renew:
                deadline_ms = now_ms() + round(self.call.timeout * 1000)
            try:
                self._bus.engines(self.call.model.key)
                self._replace_requests(deadline_ms)
                await self._bus.submit(self.call.model.key, self._sent, self.receive)
            except RequestError as refusal:
                error = refusal
                self._withdraw(error)
                if error.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    break
            else:
                if renew:
                    self._set_expiry()
                return
        self.close(error)

    def _replace_requests(self, deadline_ms: int) -> None:
        choices = list(self._open.values())
        for choice in choices:
            tokens = choice.tokens
            choice.request = continuation(choice.request, tokens, self._fingerprint, deadline_ms)
            choice.fold = Fold(count=len(tokens))
        self._open = {choice.request.id: choice for choice in choices}
        self._sent = [choice.request for choice in choices]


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

    def _fail(self, error: RequestError) -> None:
        self.close(error)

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
