"""Sends a call's answer as server-sent events."""

import asyncio
from http import HTTPStatus

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tailrace_gateway.apis.base import JsonAPI
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.limits.budget import Claim
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.http.responses import CallResponse, ErrorResponse, write
from tailrace_shared.errors import RequestError

SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx holds events back.
]
# Proxies cut a stream that is silent for long. Ours is silent for at most twice this.
KEEP_ALIVE_SECONDS = 5
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip


class EventStreamResponse(CallResponse):
    """A resumable stream's events have the ids 1, 2, 3 and so on."""

    def __init__(
        self,
        stream: Stream,
        api: JsonAPI,
        claim: Claim,
        *,
        last_event_id: int = 0,
        is_event_source: bool = False,
    ) -> None:
        """The client already has the events up to `last_event_id`, so they are left out.

        An EventSource reconnects after any 200. So when it resumes, the status is held back until
        there is something to send, and if the stream ends first it gets another.
        """
        super().__init__(stream, api)
        self._claim = claim
        self._last_event_id = last_event_id
        self._holds_status_back = is_event_source and last_event_id > 0
        self._num_events = 0
        self._has_begun = False
        self._is_silent = False
        self._writing = asyncio.Lock()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = self._api
        writer = api.make_writer(self._stream.call)
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        instead: Response | None = None
        try:
            await self._write(send, self._encode(writer.opening()))
            async for deltas in self._claim.read(self._stream):
                await self._write(send, self._encode(writer.chunks(deltas)))
            closing = self._encode(writer.closing())
            if not closing:
                instead = Response(status_code=HTTPStatus.NO_CONTENT)
        except RequestError as error:
            # An error has no event id, since another connection to the stream may not get it.
            chunks = writer.failure(error) or [api.error_body(error)]
            closing = b"".join(map(api.encode_event, chunks))
            if error.status != HTTPStatus.SERVICE_UNAVAILABLE:  # after that one it should resume
                instead = ErrorResponse(error, api)
        finally:
            keeping_alive.cancel()
        if instead and not self._has_begun:
            await instead(scope, receive, send)
        else:
            await self._write(send, closing + api.end_of_stream, is_last=True)

    async def _write(self, send: Send, body: bytes, *, is_last: bool = False) -> None:
        if self._holds_status_back and not (body or is_last):
            return
        async with self._writing:
            if not self._has_begun:
                self._has_begun = True
                headers = SSE_HEADERS + self.raw_headers
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write(send, body, is_last=is_last)
            if body:
                self._is_silent = False

    async def _keep_alive(self, send: Send) -> None:
        while True:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent:
                await self._write(send, KEEP_ALIVE)

    def _encode(self, chunks: list[Json]) -> bytes:
        encode_event = self._api.encode_event
        if not self._stream.id:
            return b"".join(map(encode_event, chunks))
        events = []
        for chunk in chunks:
            self._num_events += 1
            if self._num_events > self._last_event_id:
                events.append(b"id: %d\n%b" % (self._num_events, encode_event(chunk)))
        return b"".join(events)
