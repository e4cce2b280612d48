"""What the gateway's and the engine's HTTP apps share: keys, errors, metrics and probes."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace_gateway.access import Access
from tailrace_gateway.apis import shapes
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.http.openapi import described
from tailrace_gateway.http.request_log import log_entry, route_path
from tailrace_gateway.http.responses import ErrorResponse, json_response
from tailrace_shared.errors import RequestError, internal_error
from tailrace_shared.version import VERSION

# FastAPI's own telemetry is off, because it would record URLs, and those hold stream ids.
NO_TELEMETRY: Any = dict.fromkeys(["auto_configure", "logs", "metrics", "tracing"], False)
PROBE_PATHS = ("/health", "/health/ready", "/health/live")
# The console's files hold no data, and a browser must load them before it can ask for a key.
CONSOLE_PATHS = re.compile(r"/|/console/[\w.-]+")


class Readiness(NamedTuple):
    is_ready: bool
    report: Json  # the body of /health; a caller without a key sees only its "status"


class KeyCheck:
    """Sets scope["tenant"] from the API key. Without a valid key, only public paths answer."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            scope["tenant"] = self._access.tenant(
                headers.get("authorization"), headers.get("x-api-key")
            )
            log_entry(scope).key_name = self._access.key_names.get(scope["tenant"])
        except RequestError as error:
            path = route_path(scope)
            if path not in PROBE_PATHS and not CONSOLE_PATHS.fullmatch(path):
                await ErrorResponse(error, APIS.api_for_path(path))(scope, receive, send)
                return
        await self._app(scope, receive, send)


class Cleanup:
    """Gives each request an ExitStack, scope["cleanup"], that closes once its response is sent."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as cleanup:
            scope["cleanup"] = cleanup
            await self._app(scope, receive, send)


def base_app(
    access: Access,
    registry: CollectorRegistry,
    *,
    check_readiness: Callable[[], Readiness],
    is_alive: Callable[[], bool],
    root_path: str = "",
    has_spec: bool = True,
) -> FastAPI:
    app = FastAPI(
        title="Tailrace",
        version=VERSION,
        root_path=root_path.rstrip("/"),
        openapi_url="/openapi.json" if has_spec else None,
        docs_url=None,
        redoc_url=None,
        telemetry=NO_TELEMETRY,
    )
    app.add_middleware(Cleanup)
    app.add_middleware(KeyCheck, access)

    @app.get("/health", responses=described(shapes.Health))
    @app.get("/health/ready", responses=described(shapes.Health))
    async def readiness(request: Request) -> Response:
        is_ready, report = check_readiness()
        if "tenant" not in request.scope:
            report = {"status": report["status"]}
        return json_response(report, probe_status(is_ready))

    @app.get("/health/live", response_class=Response)
    async def liveness() -> Response:
        return Response(status_code=probe_status(is_alive()))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version", responses=described(shapes.Version))
    async def show_version() -> Response:
        return json_response({"version": app.version})

    for error_class in (RequestError, HTTPException, Exception):
        app.add_exception_handler(error_class, handle_error)
    return app


def probe_status(is_healthy: bool) -> HTTPStatus:
    return HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE


async def handle_error(request: Request, error: Exception) -> Response:
    api = APIS.api_for_path(route_path(request.scope))
    if isinstance(error, HTTPException):
        response = ErrorResponse(RequestError(error.detail, status=error.status_code), api)
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, RequestError):
        error = internal_error()
    return ErrorResponse(error, api)
