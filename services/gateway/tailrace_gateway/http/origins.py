"""Decides which web pages may use the gateway."""

from http import HTTPStatus

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.http.responses import error_response
from tailrace_shared.errors import RequestError

LOOPBACK_PAGES = r"https?://(([\w-]+\.)*localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?"
EXPOSED_HEADERS = "Retry-After", "X-Request-Id", "X-Stream-Id"


class RefusingCORSMiddleware(CORSMiddleware):
    """CORS only hides an answer from a page. This keeps its request from running too."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is None or self.is_allowed_origin(origin):
            await super().__call__(scope, receive, send)
            return
        error = RequestError(
            "this page's origin may not use the server: add it to --allowed-origins",
            status=HTTPStatus.FORBIDDEN,
        )
        await error_response(error, APIS.api_for_path(scope["path"]))(scope, receive, send)


def allow_origins(app: FastAPI, origins: list[str] | None, *, is_private: bool) -> None:
    """With no `origins`, pages on loopback are allowed. Call it after other middleware is added.

    A server `is_private` if all that guards it is that only its own machine can reach it. Any page
    in that machine's browser can reach it too.
    """
    app.add_middleware(
        RefusingCORSMiddleware if is_private else CORSMiddleware,
        allow_origins=origins or (),
        allow_origin_regex=LOOPBACK_PAGES if origins is None else None,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=EXPOSED_HEADERS,
    )
