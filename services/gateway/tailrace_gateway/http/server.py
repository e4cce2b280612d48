"""Runs the HTTP app on a socket, under someone else's signal handling."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.http.app import create_app
from tailrace_gateway.ports import port_errors

BACKLOG = 4096
FLUSH_SECONDS = 2


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serve_http(frontend: Frontend, listener: socket.socket) -> AsyncIterator[None]:
    host, port = listener.getsockname()[:2]
    with port_errors(host, port, "--port"):
        listener.listen(BACKLOG)
    config = uvicorn.Config(
        create_app(frontend),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=75,  # past the 60 s of common proxies, so that they hang up first
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    server = Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        await frontend.drain(0)
        server.should_exit = True
        await task
