"""One HTTP connection, with the limits on its client that uvicorn does not set."""

import asyncio
import contextlib
import socket
from http import HTTPStatus
from typing import Any

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.settings import ClientSettings
from tailrace_shared.errors import RequestError, UnavailableError

CHECKS_PER_TIMEOUT = 4
# A body must grow by this much within each timeout, so that a trickle cannot hold it open.
PROGRESS_BYTES = 16 << 10
MAX_PIPELINED = 256
# The kernel would queue megabytes, and hide for that long whether the client reads.
KERNEL_QUEUE_BYTES = 128 << 10


class Connection(HttpToolsProtocol):
    def __init__(self, limits: ClientSettings, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._limits = limits
        self._last_progress = self.loop.time()
        self._in_request = False  # between its first byte and its last
        self._header_bytes = 0
        self._body_bytes = 0  # since the last progress

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, KERNEL_QUEUE_BYTES
            )
        self._check_later()
        most = self._limits.max_connections
        if len(self.connections) > most:
            self._refuse(UnavailableError(f"{most} connections are open (--max-connections)"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Feeds the parser in pieces, since it keeps all of a header until the header ends."""
        most = self._limits.max_header_bytes
        start = 0
        while start < len(data) and not self.transport.is_closing():
            piece = data[start : start + most - self._header_bytes]
            start += len(piece)
            self._header_bytes += len(piece)  # the parser's callbacks reset it past the headers
            super().data_received(piece)
            if self._header_bytes >= most:
                message = f"the headers must be at most {most} bytes (--max-header-bytes)"
                self._refuse(
                    RequestError(message, status=HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
                )
            elif len(self.pipeline) > MAX_PIPELINED:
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

    def _note_progress(self) -> None:
        self._last_progress = self.loop.time()
        self._body_bytes = 0

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _waits_for_client(self) -> bool:
        if self.flow.write_paused or self.transport.is_closing():
            return True
        if self._in_request:
            return not self.flow.read_paused and not self.pipeline
        # Between requests, uvicorn's keep-alive timer closes it, but any byte stops that timer.
        return not self._is_answering() and self.timeout_keep_alive_task is None

    def _check_later(self) -> None:
        seconds = self._limits.client_timeout / CHECKS_PER_TIMEOUT
        self._timer = self.loop.call_later(seconds, self._check)

    def _check(self) -> None:
        self._check_later()
        timeout = self._limits.client_timeout
        if not self._waits_for_client():
            self._note_progress()
        elif self.loop.time() - self._last_progress < timeout:
            return
        elif self._in_request and not self.transport.is_closing():
            message = f"the request stalled for {timeout:g} seconds (--client-timeout)"
            self._refuse(RequestError(message, status=HTTPStatus.REQUEST_TIMEOUT))
        else:
            self.transport.abort()  # closing would wait for the client to read

    def _refuse(self, error: RequestError) -> None:
        """Says why, unless that would cut into another response, and hangs up."""
        if self.transport.is_closing():
            return
        cycle = self.cycle
        is_answered = cycle is not None and cycle.response_started
        if self.pipeline or (is_answered and (cycle.more_body or not cycle.response_complete)):
            self.transport.close()
            return
        body = orjson.dumps(error_body(error))
        lines = [
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}",
            "content-type: application/json",
            f"content-length: {len(body)}",
            "connection: close",
        ]
        if isinstance(error, UnavailableError):
            lines.append("retry-after: 1")
        self.transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
        self.transport.close()
