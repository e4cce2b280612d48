"""Sends a stream to an HTTP client, and closes it if the client leaves."""

import asyncio
from collections.abc import Iterable
from urllib.parse import quote

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.openai_api.responses import Answer, Json, error_body
from tailrace_shared.errors import RequestError

DONE = b"data: [DONE]\n\n"
HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F)))
SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Json, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error_body(error), error.status)


def frames(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks])


class GenerationResponse(Response):
    """Plain ASGI: StreamingResponse's task group and generator cost more than a token does."""

    def __init__(self, stream: Stream, answer: Answer, *, sse: bool) -> None:
        self._stream, self._answer, self._sse = stream, answer, sse
        self.background = None
        self.raw_headers = [(b"x-request-id", quote(answer.request_id, HEADER_SAFE).encode())]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._close_on_disconnect(receive))
        try:
            await (self._send_events(send) if self._sse else self._send_whole(scope, receive, send))
        finally:
            watcher.cancel()
            self._stream.close()

    async def _close_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.close()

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
        await write(send, frames(answer.opening()))
        try:
            async for deltas in self._stream:
                await write(send, frames(answer.chunks(deltas)))
            closing = answer.closing()
        except RequestError as error:
            closing = [error_body(error)]
        await send({"type": "http.response.body", "body": frames(closing) + DONE})


async def write(send: Send, body: bytes) -> None:
    if body:
        await send({"type": "http.response.body", "body": body, "more_body": True})
