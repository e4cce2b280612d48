"""Runs the gRPC service, with health and reflection."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.grpc.callers import KeyCheck
from tailrace_gateway.grpc.service import Inference
from tailrace_gateway.grpc.timeouts import RequestReader
from tailrace_gateway.ports import address_of
from tailrace_gateway.settings import ClientSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.v1 import inference_pb2, inference_pb2_grpc

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
SHUTDOWN_SECONDS = 2
HEALTH_POLL_SECONDS = 0.2
OPTIONS = [
    ("grpc.so_reuseport", 0),  # With it, a second server would silently share the port.
    ("grpc.keepalive_time_ms", 60_000),  # Pings find vanished clients, and free their requests.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.bdp_probe", 0),  # With it, an RPC that waits to be read could buffer megabytes.
]


@contextlib.asynccontextmanager
async def serve_grpc(
    frontend: Frontend,
    placeholder: socket.socket,
    access: Access,
    budget: MemoryBudget,
    clients: ClientSettings,
) -> AsyncIterator[str]:
    """Serve until the block ends, and yield the address.

    gRPC cannot adopt a socket, so `placeholder` only reserves the port, and is closed here.
    """
    timeout_ms = round(clients.client_timeout * 1000)
    limits = [
        ("grpc.max_receive_message_length", frontend.limits.max_body_bytes),
        ("grpc.max_concurrent_streams", frontend.limits.max_session_streams),
        ("grpc.max_allowed_incoming_connections", clients.max_connections),
        ("grpc.server_handshake_timeout_ms", timeout_ms),
        ("grpc.max_connection_idle_ms", timeout_ms),  # A channel reconnects when it is next used.
    ]
    logs = frontend.settings.log_requests
    server = grpc.aio.server(
        interceptors=[
            KeyCheck(access, logs=logs),
            RequestReader(clients.client_timeout, logs=logs),
        ],
        options=OPTIONS + limits,
        maximum_concurrent_rpcs=clients.max_connections,
    )
    inference = Inference(frontend, access, budget, clients.client_timeout)
    inference_pb2_grpc.add_InferenceServicer_to_server(inference, server)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    service_names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(service_names, server)
    address = address_of(placeholder)
    placeholder.close()
    credentials = tls_credentials(access)
    try:
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: check --grpc-port") from error
    reporter = asyncio.create_task(report_health(frontend, health_service))
    await server.start()
    try:
        yield address
    finally:
        reporter.cancel()
        await frontend.drain(0)
        await health_service.enter_graceful_shutdown()
        await server.stop(SHUTDOWN_SECONDS)


def tls_credentials(access: Access) -> grpc.ServerCredentials | None:
    chain = access.settings.ssl_certfile
    if not chain:
        return None
    settings = access.settings
    if settings.ssl_ciphers or settings.ssl_cert_reqs == ssl.CERT_OPTIONAL:
        raise StartupError("--grpc-port cannot be used with --ssl-ciphers or --ssl-cert-reqs 1")
    key = settings.ssl_keyfile or chain
    authorities = Path(settings.ssl_ca_certs).read_bytes() if settings.ssl_ca_certs else None
    return grpc.ssl_server_credentials(
        [(Path(key).read_bytes(), Path(chain).read_bytes())],
        root_certificates=authorities,
        require_client_auth=settings.ssl_cert_reqs == ssl.CERT_REQUIRED,
    )


async def report_health(frontend: Frontend, health_service: Any) -> None:
    """The server counts as serving while any of its models has an engine that is ready."""
    catalog = frontend.catalog
    statuses = health_pb2.HealthCheckResponse
    reported = None
    while True:
        is_ready = any(catalog.is_ready(model) for model in catalog.models)
        status = statuses.SERVING if is_ready else statuses.NOT_SERVING
        if status != reported:
            for name in "", SERVICE:  # The empty name stands for the whole server.
                await health_service.set(name, status)
            reported = status
        await asyncio.sleep(HEALTH_POLL_SECONDS)
