"""API keys, which are also tenants, and TLS."""

import hashlib
import ipaddress
import os
import socket
import ssl
from http import HTTPStatus

import structlog

from tailrace_gateway.settings import AccessSettings
from tailrace_shared.errors import RequestError, StartupError

log = structlog.get_logger()


class Access:
    def __init__(self, settings: AccessSettings) -> None:
        # vLLM's variable counts too: a server that was moved over must not fall open.
        keys = settings.api_key or os.environ.get("VLLM_API_KEY", "").split()
        self.settings, self._tenants = settings, {digest(key): tenant_name(key) for key in keys}
        if settings.ssl_certfile:
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, "")
            except OSError as error:
                raise StartupError(
                    f"cannot load --ssl-certfile and --ssl-keyfile: {error}"
                ) from error

    @property
    def is_shared(self) -> bool:
        return len(self._tenants) > 1

    def tenant(self, authorization: str | None) -> str:
        if not self._tenants:
            return ""
        scheme, _, key = (authorization or "").partition(" ")
        # Digests are compared, so the time that it takes says nothing of a key.
        if scheme.lower() == "bearer" and (tenant := self._tenants.get(digest(key.strip()))):
            return tenant
        raise RequestError(
            "a valid API key is needed, as `Authorization: Bearer KEY`",
            status=HTTPStatus.UNAUTHORIZED,
        )

    def warn_if_open(self, listener: socket.socket) -> None:
        if not self._tenants and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning(
                "NO API KEY: ANYONE WHO CAN REACH THIS ADDRESS CAN USE THE SERVER; set --api-key",
                host=self.settings.host,
            )


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def tenant_name(key: str) -> str:
    """The same on every gateway. It reaches logs and Kafka, so it is costly to guess from."""
    return f"key-{hashlib.pbkdf2_hmac('sha256', key.encode(), b'tailrace', 20_000)[:8].hex()}"
