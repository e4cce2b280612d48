"""Sends responses to an HTTP client, at the pace that it reads them."""

import asyncio
from abc import ABC, abstractmethod
from http import HTTPStatus
from urllib.parse import quote

import orjson
from fastapi import Response
from starlette.types import Receive, Scope, Send

from tailrace_gateway.apis.base import JsonAPI
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.http.request_log import log_entry
from tailrace_shared.errors import RequestError

MAX_WRITE_BYTES = 128 << 10
ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"retry-after": "1"},
}


class PacedResponse(Response):
    """Returns only once the client has read its body, so the body counts as held until then."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        await write(send, bytes(self.body), is_last=True)


def json_response(content: Json, status: int = 200) -> Response:
    return PacedResponse(orjson.dumps(content), status, media_type="application/json")


class ErrorResponse(PacedResponse):
    def __init__(self, error: RequestError, api: JsonAPI) -> None:
        body = orjson.dumps(api.error_body(error))
        super().__init__(body, error.status, ERROR_HEADERS.get(error.status), "application/json")
        # A copy has no traceback, whose frames would keep the request's body in memory.
        self._error = RequestError(error.cause)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log_entry(scope).error = self._error
        await super().__call__(scope, receive, send)


class CallResponse(Response, ABC):
    """Sends a call's answer in an API's format, and leaves the stream when the client goes.

    It speaks plain ASGI, since StreamingResponse's task group and generator cost more than a
    token does.
    """

    def __init__(self, stream: Stream, api: JsonAPI) -> None:
        self._stream = stream
        self._api = api
        self.background = None
        self.raw_headers = []
        if stream.id:
            self.raw_headers.append((b"x-stream-id", quote(stream.id).encode()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log_entry(scope).clients_id = self._stream.call.response_options.request_id
        watcher = asyncio.create_task(self._leave_on_disconnect(receive))
        try:
            await self._send(scope, receive, send)
        finally:
            watcher.cancel()
            self._stream.leave()

    @abstractmethod
    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def _leave_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.leave()


class WholeResponse(CallResponse):
    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = self._api.make_writer(self._stream.call)
        try:
            response = json_response(writer.whole(await self._stream.collect()))
        except RequestError as error:
            response = ErrorResponse(error, self._api)
        response.raw_headers += self.raw_headers
        await response(scope, receive, send)


async def write(send: Send, body: bytes, *, is_last: bool = False) -> None:
    """Write in pieces, since the server buffers each one whole, however slow the client is."""
    if is_last and not body:
        await send({"type": "http.response.body", "body": b"", "more_body": False})
    for start in range(0, len(body), MAX_WRITE_BYTES):
        end = start + MAX_WRITE_BYTES
        more_body = not is_last or end < len(body)
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more_body})
