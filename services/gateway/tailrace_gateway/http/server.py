"""Runs the HTTP app on a socket, under someone else's signal handling."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn
from fastapi import FastAPI

from tailrace_gateway.http.connection import Connection
from tailrace_gateway.ports import address_of, port_errors
from tailrace_gateway.settings import AccessSettings, ClientSettings

BACKLOG = 4096
ACCEPTORS = 16  # each takes one connection in a pass of the event loop, and a busy pass is long
FLUSH_SECONDS = 2


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serve_http(
    app: FastAPI, listener: socket.socket, access: AccessSettings, clients: ClientSettings
) -> AsyncIterator[str]:
    """Yields the URL."""
    host, port = listener.getsockname()[:2]
    with port_errors(host, port, "--port"):
        listener.listen(BACKLOG)
    protocol: Any = functools.partial(Connection, clients)
    config = uvicorn.Config(
        app,
        ssl_certfile=access.ssl_certfile,
        ssl_keyfile=access.ssl_keyfile,
        http=protocol,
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
    listeners = [listener, *(listener.dup() for _ in range(ACCEPTORS - 1))]
    task = asyncio.create_task(server.serve(listeners))
    try:
        yield f"http{'s' * bool(access.ssl_certfile)}://{address_of(listener)}"
    finally:
        server.should_exit = True
        await task
