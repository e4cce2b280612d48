"""Runs the HTTP app on a socket, under someone else's signal handling."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn

from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.http.app import create_app
from tailrace_shared.errors import StartupError

BACKLOG = 4096
FLUSH_SECONDS = 2


@contextlib.contextmanager
def port_errors(host: str, port: int, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"port {port} is in use: stop what listens there, or choose another with {flag}"
            ) from error
        raise StartupError(
            f"cannot listen on {host}:{port} ({error}): check --host and {flag}"
        ) from error


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Claim the port before the model loads. Connections are refused until it is served."""
    with port_errors(host, port, flag):
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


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
