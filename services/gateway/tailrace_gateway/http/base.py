"""What both services' HTTP apps have: keys, errors, metrics and probes."""

from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace_gateway.access import Access
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.http.responses import error_response, json_response
from tailrace_shared.errors import RequestError, internal_error

Probe = Callable[[], tuple[bool, Json]]
# FastAPI would export on its own, and record URLs, which hold stream ids.
QUIET: Any = dict.fromkeys(["auto_configure", "logs", "metrics", "tracing"], False)
PROBES = "/health", "/health/ready", "/health/live"


class KeyCheck:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["tenant"] = self._access.tenant(Headers(scope=scope).get("authorization"))
        except RequestError as error:
            if scope["path"] not in PROBES:
                return await error_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)


class Cleanup:
    """Gives each request an ExitStack, scope["cleanup"], that closes once its response is sent."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as scope["cleanup"]:
            await self._app(scope, receive, send)


def base_app(
    access: Access, registry: CollectorRegistry, ready: Probe, live: Callable[[], bool]
) -> FastAPI:
    app = FastAPI(
        title="Tailrace",
        version=version("tailrace"),
        docs_url=None,
        redoc_url=None,
        telemetry=QUIET,
    )
    app.add_middleware(Cleanup)
    app.add_middleware(KeyCheck, access)

    @app.get("/health")
    @app.get("/health/ready")
    async def readiness(request: Request) -> Response:
        is_ready, report = ready()
        shown = report if "tenant" in request.scope else {"status": report["status"]}
        return json_response(shown, HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE)

    @app.get("/health/live")
    async def liveness() -> Response:
        return Response(status_code=HTTPStatus.OK if live() else HTTPStatus.SERVICE_UNAVAILABLE)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def show_version() -> Response:
        return json_response({"version": app.version})

    for kind in RequestError, HTTPException, Exception:
        app.add_exception_handler(kind, handle_error)
    return app


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(RequestError(error.detail, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, RequestError):
        error = internal_error()
    return error_response(error)
