"""Sends a stream to an HTTP client, and leaves it if the client does."""

import asyncio
from collections.abc import Iterable
from urllib.parse import quote

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tailrace_gateway.apis.encoding import Json, one_line
from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.apis.openai.responses import Answer
from tailrace_gateway.frontend.limits.budget import Claim
from tailrace_gateway.frontend.stream import Stream
from tailrace_shared.errors import RequestError

WRITE_BYTES = 128 << 10
DONE = b"data: [DONE]\n\n"
HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F)))
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class PacedResponse(Response):
    """Sends its body as the client reads it, so that it counts as held until it has left."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        await write(send, bytes(self.body), last=True)


def json_response(content: Json, status: int = 200) -> Response:
    return PacedResponse(orjson.dumps(content), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    response.headers.update(ERROR_HEADERS.get(error.status, {}))
    return response


def frames(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % one_line(chunk) for chunk in chunks])


class GenerationResponse(Response):
    """Plain ASGI: StreamingResponse's task group and generator cost more than a token does."""

    def __init__(self, stream: Stream, claim: Claim, *, sse: bool, last_event_id: int = 0) -> None:
        claim.follow(stream)
        self._claim = claim
        self._stream, self._answer, self._sse = stream, Answer(stream.call), sse
        self._count, self._last_event_id = 0, last_event_id
        self.background = None
        request_id = stream.call.presentation.request_id
        self.raw_headers = [(b"x-request-id", quote(request_id, HEADER_SAFE).encode())]
        if stream.id:
            self.raw_headers.append((b"x-stream-id", quote(stream.id).encode()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._leave_on_disconnect(receive))
        try:
            await (self._send_events(send) if self._sse else self._send_whole(scope, receive, send))
        finally:
            watcher.cancel()
            self._stream.leave()

    async def _leave_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.leave()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(self._answer.whole(await self._stream.collect()))
        except RequestError as error:
            response = error_response(error)
        response.raw_headers += self.raw_headers
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        answer, headers = self._answer, SSE_HEADERS + self.raw_headers
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(send, self._numbered(answer.opening()))
        try:
            async for deltas in self._claim.read(self._stream):
                await write(send, self._numbered(answer.chunks(deltas)))
            closing = self._numbered(answer.closing())
        except RequestError as error:
            closing = frames([error_body(error)])  # no id: it may be this connection's alone
        await write(send, closing + DONE, last=True)

    def _numbered(self, chunks: list[Json]) -> bytes:
        """A resumable stream's frames have their ordinals as ids; those seen are left out."""
        if not self._stream.id:
            return frames(chunks)
        first, self._count = self._count + 1, self._count + len(chunks)
        return b"".join(
            b"id: %d\n%b" % (ordinal, frames([chunk]))
            for ordinal, chunk in enumerate(chunks, first)
            if ordinal > self._last_event_id
        )


async def write(send: Send, body: bytes, *, last: bool = False) -> None:
    """In pieces, since the server takes any piece whole, however little the client has read."""
    for start in range(0, len(body), WRITE_BYTES):
        end = start + WRITE_BYTES
        more = not last or end < len(body)
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more})
