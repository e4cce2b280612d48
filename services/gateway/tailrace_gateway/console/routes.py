"""Serves the console's files, which a browser runs as they are."""

from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, Response

from tailrace_shared.errors import RequestError

FILES = Path(__file__).with_name("static")
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    # Even if a model's text became markup, it could run no script and reach no other host.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def console_router() -> APIRouter:
    contents = {
        path.name: path.read_bytes() for path in FILES.iterdir() if path.suffix in MEDIA_TYPES
    }
    router = APIRouter(include_in_schema=False)

    @router.get("/console/{name}")
    async def file(name: str) -> Response:
        if name not in contents:
            raise RequestError("the console has no such file", status=HTTPStatus.NOT_FOUND)
        return Response(contents[name], headers=HEADERS, media_type=MEDIA_TYPES[Path(name).suffix])

    @router.get("/")
    async def page() -> Response:
        return await file("index.html")

    return router
