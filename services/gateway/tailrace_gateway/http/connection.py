"""One HTTP connection, with the limits on slow or greedy clients that uvicorn lacks."""

import asyncio
import contextlib
import os
import socket
from http import HTTPStatus
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.settings import ClientSettings
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.telemetry.logs import log_request

CHECKS_PER_TIMEOUT = 4
# A body must grow by this much within each timeout, so that a trickle cannot hold it open.
PROGRESS_BYTES = 16 << 10
MAX_PIPELINED_REQUESTS = 256
# By default the kernel queues megabytes of output, which hides that a client has stopped reading.
KERNEL_QUEUE_BYTES = 128 << 10
# conda's Python is built against headers too old to have Linux's number for it.
TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


class Connection(HttpToolsProtocol):
    """A timer ends the connection once it has waited --client-timeout for the client."""

    def __init__(
        self, settings: ClientSettings, logs: bool, *arguments: Any, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._settings = settings
        self._logs = logs
        self._last_progress = self.loop.time()
        self._in_request = False  # true from a request's first byte to its last
        self._header_bytes = 0
        self._body_bytes = 0  # since the last progress

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, KERNEL_QUEUE_BYTES
            )
        self._check_later()
        limit = self._settings.max_connections
        if len(self.connections) > limit:
            self._refuse(UnavailableError(f"{limit} connections are open (--max-connections)"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feed the parser in pieces, because it would buffer a header of any length."""
        limit = self._settings.max_header_bytes
        start = 0
        while start < len(data) and not self.transport.is_closing():
            piece = data[start : start + limit - self._header_bytes]
            start += len(piece)
            # The parser's callbacks reset this count once the headers have ended.
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes >= limit:
                message = f"the headers must be at most {limit} bytes (--max-header-bytes)"
                self._refuse(
                    RequestError(message, status=HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
                )
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True
        self._note_progress()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = 0

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= PROGRESS_BYTES:
            self._note_progress()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_request = False
        self._header_bytes = 0

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_progress()

    def send_400_response(self, msg: str) -> None:
        self._refuse(RequestError("the request is not valid HTTP"))

    def _note_progress(self) -> None:
        self._last_progress = self.loop.time()
        self._body_bytes = 0

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _response_is_under_way(self) -> bool:
        """Whether a response has begun, and either it or its request has not ended."""
        cycle = self.cycle
        if cycle is None or not cycle.response_started:
            return False
        return cycle.more_body or not cycle.response_complete

    def _waits_for_client(self) -> bool:
        if self.flow.write_paused or self.transport.is_closing():
            return True
        if self._in_request:
            return not self.flow.read_paused and not self.pipeline
        # uvicorn's keep-alive timer closes an idle connection, but any byte stops that timer.
        return not self._is_answering() and self.timeout_keep_alive_task is None

    def _check_later(self) -> None:
        seconds = self._settings.client_timeout / CHECKS_PER_TIMEOUT
        self._timer = self.loop.call_later(seconds, self._check)

    def _check(self) -> None:
        self._check_later()
        timeout = self._settings.client_timeout
        if not self._waits_for_client():
            self._note_progress()
            return
        if self.loop.time() - self._last_progress < timeout:
            return
        if self._in_request and not self.transport.is_closing():
            message = f"the request stalled for {timeout:g} seconds (--client-timeout)"
            self._refuse(RequestError(message, status=HTTPStatus.REQUEST_TIMEOUT))
        else:
            self.transport.abort()  # closing would wait for the client to read

    def _refuse(self, error: RequestError) -> None:
        """Send the error and hang up. If it would corrupt another response, only hang up."""
        if self.transport.is_closing():
            return
        if self.pipeline or self._response_is_under_way():
            self.transport.close()
            return
        request_id = os.urandom(8).hex()
        if self._logs:
            log_request(error.status, error, request_id=request_id, door="http")
        body = orjson.dumps(error_body(error))
        lines = [
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}",
            "content-type: application/json",
            f"content-length: {len(body)}",
            f"x-request-id: {request_id}",
            "connection: close",
        ]
        if isinstance(error, UnavailableError):
            lines.append("retry-after: 1")
        self.transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
        self.transport.close()
