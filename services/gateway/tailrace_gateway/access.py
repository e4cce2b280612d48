"""Checks API keys and TLS files. Each key is a tenant: a caller kept apart from the others."""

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
        self.settings = settings
        # vLLM's variable counts too, so that a deployment which moves from vLLM keeps its key.
        keys = settings.api_key or os.environ.get("VLLM_API_KEY", "").split()
        self._tenants = {digest(key): tenant_name(key) for key in keys}
        names = settings.api_key_name
        if names and len(names) != len(keys):
            raise StartupError(f"--api-key-name gives {len(names)} names for {len(keys)} keys")
        tenants = [self._tenants[digest(key)] for key in keys]
        self.key_names = dict(zip(tenants, names, strict=False))  # by tenant
        if settings.ssl_certfile:
            check_tls(settings.ssl_certfile, settings)

    @property
    def may_change_adapters(self) -> bool:
        variable = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower()
        return self.settings.allow_runtime_lora_updating or variable in ("1", "true")

    @property
    def is_shared(self) -> bool:
        """Whether there is more than one tenant."""
        return len(self._tenants) > 1

    def tenant(self, authorization: str | None, api_key: str | None = None) -> str:
        """The tenant that either header proves, or a 401. Without keys, it is empty."""
        if not self._tenants:
            return ""
        scheme, _, token = (authorization or "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else None), api_key:
            # The lookup compares digests, so its timing reveals nothing about a key.
            tenant = key and self._tenants.get(digest(key.strip()))
            if tenant:
                return tenant
        raise RequestError(
            "a valid API key is needed, as `Authorization: Bearer KEY`",
            status=HTTPStatus.UNAUTHORIZED,
        )

    def is_private(self, listener: socket.socket) -> bool:
        """Whether the server has no key, because only its own machine can reach it."""
        return not self._tenants and is_on_loopback(listener)

    def warn_if_open(self, listener: socket.socket) -> None:
        if not self._tenants and not is_on_loopback(listener):
            log.warning(
                "NO API KEY: ANYONE WHO CAN REACH THIS ADDRESS CAN USE THE SERVER; set --api-key",
                host=self.settings.host,
            )


def is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def check_tls(certfile: str, settings: AccessSettings) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password, OpenSSL would prompt for that of an encrypted key.
        context.load_cert_chain(certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise StartupError(f"cannot load --ssl-certfile and --ssl-keyfile: {error}") from error
    try:
        if settings.ssl_ca_certs:
            context.load_verify_locations(settings.ssl_ca_certs)
    except OSError as error:
        raise StartupError(f"cannot load --ssl-ca-certs: {error}") from error
    try:
        if settings.ssl_ciphers:
            context.set_ciphers(settings.ssl_ciphers)
    except ssl.SSLError as error:
        raise StartupError("--ssl-ciphers names no cipher that OpenSSL has") from error


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def tenant_name(key: str) -> str:
    """A name that every gateway derives alike from the key.

    It appears in logs and in Kafka, so a slow hash makes it costly to guess the key from it.
    """
    slow_hash = hashlib.pbkdf2_hmac("sha256", key.encode(), salt=b"tailrace", iterations=20_000)
    return f"key-{slow_hash[:8].hex()}"
