"""Runs an HTTP app with uvicorn, on a socket that is already bound."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import uvicorn

from tailrace_gateway.http.connection import Connection
from tailrace_gateway.http.request_log import RequestLog
from tailrace_gateway.ports import address_of, port_errors
from tailrace_gateway.settings import AccessSettings, ClientSettings

BACKLOG = 4096
# A listening socket accepts one connection in each pass of the event loop, and under load a pass
# is long. So the socket is duplicated.
NUM_LISTENERS = 16
KEEP_ALIVE_SECONDS = 75  # longer than the 60 s of common proxies, so that they hang up first
FLUSH_SECONDS = 2  # how long a stopping server waits for responses that are still being sent


class Server(uvicorn.Server):
    """Leaves signals to the service, which has more than this server to stop."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@contextlib.asynccontextmanager
async def serve_http(
    app: RequestLog, listener: socket.socket, access: AccessSettings, clients: ClientSettings
) -> AsyncIterator[str]:
    """Serve until the body ends. Yields the server's base URL."""
    host, port = listener.getsockname()[:2]
    with port_errors(host, port, "--port"):
        listener.listen(BACKLOG)
    protocol: Any = functools.partial(Connection, clients, app.logs)
    config = uvicorn.Config(
        app,
        ssl_certfile=access.ssl_certfile,
        ssl_keyfile=access.ssl_keyfile,
        ssl_ca_certs=access.ssl_ca_certs,
        ssl_cert_reqs=access.ssl_cert_reqs,
        http=protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=FLUSH_SECONDS,
    )
    if access.ssl_ciphers:
        config.ssl_ciphers = access.ssl_ciphers
    server = Server(config)
    listeners = [listener] + [listener.dup() for _ in range(NUM_LISTENERS - 1)]
    task = asyncio.create_task(server.serve(listeners))
    scheme = "https" if access.ssl_certfile else "http"
    try:
        yield f"{scheme}://{address_of(listener)}"
    finally:
        server.should_exit = True
        await task
