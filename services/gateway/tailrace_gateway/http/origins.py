"""Decides which web pages may use the gateway."""

import re
from http import HTTPStatus

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.http.request_log import route_path
from tailrace_gateway.http.responses import ErrorResponse
from tailrace_gateway.settings import ServerSettings
from tailrace_shared.errors import RequestError

LOOPBACK_PAGES = r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
EXPOSED_HEADERS = "Retry-After", "X-Request-Id", "X-Stream-Id"


class RefusingCORSMiddleware(CORSMiddleware):
    """CORS only hides an answer from a page. This keeps its request from running too."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or self.is_allowed_origin(origin) or is_console(origin, headers):
            await super().__call__(scope, receive, send)
            return
        error = RequestError(
            "this page's origin may not use the server: add it to --allowed-origins",
            status=HTTPStatus.FORBIDDEN,
        )
        await ErrorResponse(error, APIS.api_for_path(route_path(scope)))(scope, receive, send)


def is_console(origin: str, headers: Headers) -> bool:
    """Any site can make its name resolve to loopback, so matching the host is not enough."""
    is_own = origin.partition("://")[2] == headers.get("host")
    return is_own and bool(re.fullmatch(LOOPBACK_PAGES, origin))


def allow_origins(app: FastAPI, settings: ServerSettings, *, is_private: bool) -> None:
    """By default, pages on loopback are allowed. Call it after other middleware is added.

    A server `is_private` if all that guards it is that only its own machine can reach it. Any page
    in that machine's browser can reach it too.
    """
    origins = settings.origins()
    app.add_middleware(
        RefusingCORSMiddleware if is_private else CORSMiddleware,
        allow_origins=origins or (),
        allow_origin_regex=LOOPBACK_PAGES if origins is None else None,
        allow_methods=settings.json_list("allowed_methods"),
        allow_headers=settings.json_list("allowed_headers"),
        allow_credentials=settings.allow_credentials,
        expose_headers=EXPOSED_HEADERS,
    )
