"""Binds the ports that the HTTP and gRPC servers listen on."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from tailrace_shared.errors import StartupError


@contextlib.contextmanager
def port_errors(host: str, port: int, flag: str) -> Iterator[None]:
    """Turn a failure to bind or to listen into a StartupError that names the port's flag."""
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
    """Bind the port without listening, so that connections are refused until a server starts."""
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
