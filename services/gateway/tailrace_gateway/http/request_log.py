"""Gives every HTTP response an X-Request-Id, and every request one line in the log."""

import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailrace_gateway.frontend.input.prepare import PUBLIC_ID_BYTES
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST
from tailrace_shared.errors import RequestError
from tailrace_shared.telemetry.logs import log_request

HEADER_SAFE_CHARACTERS = "".join(map(chr, range(0x21, 0x7F)))
MAX_LOGGED_LENGTH = 256
# Whoever has one of these ids can read its answer.
SECRET_ID = re.compile(r"(/v1/(?:streams|responses)/).+", re.DOTALL)
# Probes, scrapers and the console ask for these all the time.
ROUTINE_PATHS = re.compile(r"/(health(/ready|/live)?|metrics|console/.*)")


@dataclass(slots=True)
class LogEntry:
    """What the handlers of a request tell its log line. It is scope["log"]."""

    route: str
    clients_id: str | None
    public_id: bytes = field(default_factory=lambda: os.urandom(PUBLIC_ID_BYTES))
    key_name: str | None = None
    model: str | None = None
    error: RequestError | None = None
    is_call: bool = False  # The Frontend logs a call, since one may outlive its request.

    @property
    def request_id(self) -> str:
        return self.clients_id[:MAX_LOGGED_LENGTH] if self.clients_id else self.public_id.hex()


def log_entry(scope: Scope) -> LogEntry:
    if "log" not in scope:
        path = SECRET_ID.sub(r"\1{id}", scope["path"][:MAX_LOGGED_LENGTH])
        scope["log"] = LogEntry(
            f"{scope['method']} {path}", Headers(scope=scope).get("x-request-id")
        )
    entry: LogEntry = scope["log"]
    return entry


def route_path(scope: Scope) -> str:
    """The path without --root-path, which a proxy may or may not have removed."""
    path: str = scope["path"]
    root: str = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class RequestLog:
    """Wraps a whole app, so that it also sees the responses of its middleware."""

    def __init__(
        self, app: ASGIApp, *, logs: bool = True, quiet_paths: Collection[str] = ()
    ) -> None:
        self._app = app
        self.logs = logs
        self._quiet_paths = quiet_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = log_entry(scope)
        began = time.monotonic()
        status = CLIENT_CLOSED_REQUEST

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                request_id = quote(entry.request_id, HEADER_SAFE_CHARACTERS).encode()
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self.logs and not entry.is_call:
                path = route_path(scope)
                is_quiet = path in self._quiet_paths or bool(ROUTINE_PATHS.fullmatch(path))
                log_request(
                    status,
                    entry.error,
                    is_routine=is_quiet and not entry.error,
                    request_id=entry.request_id,
                    door="http",
                    route=entry.route,
                    tenant=scope.get("tenant"),
                    key_name=entry.key_name,
                    model=entry.model and entry.model[:MAX_LOGGED_LENGTH],
                    seconds=round(time.monotonic() - began, 3),
                )
