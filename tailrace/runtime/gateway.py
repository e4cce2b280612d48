"""Puts a Frontend behind its APIs: HTTP, gRPC and Kafka pipelines."""

import asyncio
import gc
import re
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack

from prometheus_client import CollectorRegistry

from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace.runtime.engines import Engines
from tailrace.runtime.lifecycle import running
from tailrace.runtime.report import say
from tailrace_gateway.access import Access
from tailrace_gateway.console.routes import console_router
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.http.adapters import AdapterRoutes
from tailrace_gateway.http.app import Routes
from tailrace_gateway.http.base import base_app
from tailrace_gateway.http.health import readiness
from tailrace_gateway.http.origins import allow_origins
from tailrace_gateway.http.request_log import RequestLog
from tailrace_gateway.http.server import serve_http
from tailrace_gateway.pipelines.service import Pipelines
from tailrace_gateway.ports import bind
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.gateway.bus import KafkaGatewayBus
from tailrace_shared.telemetry.metrics import watch


class Gateway:
    """A gateway's ports and servers. All that it starts ends when `exits` is closed.

    The constructor binds the ports, so that a port in use is reported before any model loads.
    """

    def __init__(
        self,
        exits: AsyncExitStack,
        service: ServiceConfig,
        config: GatewayConfig,
        registry: CollectorRegistry,
    ) -> None:
        self._exits = exits
        self._service = service
        self._config = config
        self._registry = registry
        self._access = Access(service.access)
        host = service.access.host
        self._http_socket = exits.enter_context(bind(host, config.server.port))
        self._grpc_socket = None
        if config.server.grpc_port is not None:
            grpc_socket = bind(host, config.server.grpc_port, flag="--grpc-port")
            self._grpc_socket = exits.enter_context(grpc_socket)
        self._budget = MemoryBudget(config.server.max_buffered_bytes)
        watch(
            registry,
            "tailrace:buffered_bytes",
            "Bytes that open calls hold, out of --max-buffered-bytes.",
            lambda: self._budget.limit - self._budget.free,
        )
        self._pipelines = Pipelines(config.pipelines, service.kafka)
        self._pipelines_task: asyncio.Task[None] | None = None

    async def connect_to_kafka(self, connection: Connection, models: Sequence[Model]) -> Frontend:
        """Start a Frontend whose bus is Kafka, and the pipelines and jobs that use it."""
        lifetime = self._service.lifetime
        model_keys = [model.key for model in models]
        pool_size = self._config.replies.pool_size
        bus = KafkaGatewayBus(connection, lifetime, model_keys, self._gateway_id(), pool_size)
        frontend = Frontend(bus, models, self._config.frontend, lifetime, self._registry)
        bus.publish(self._registry)
        await self._exits.enter_async_context(running(bus.run()))
        await self._exits.enter_async_context(running(frontend.catalog.watch()))
        pipelines = self._pipelines
        pipelines.connect(frontend, connection, bus.watch, self._registry)
        self._pipelines_task = await self._exits.enter_async_context(running(pipelines.run()))
        return frontend

    async def open(self, frontend: Frontend, engines: Engines | None = None) -> None:
        """Start to accept connections. `engines` are those that run in this process."""
        server = self._config.server
        access = self._access
        clients = self._service.clients
        app = base_app(
            access,
            self._registry,
            check_readiness=lambda: readiness(frontend.catalog, self._pipelines.problem),
            is_alive=engines.is_alive if engines else lambda: True,
            root_path=server.root_path,
            has_spec=not server.disable_fastapi_docs,
        )
        app.include_router(Routes(frontend, access, self._budget).router)
        app.include_router(AdapterRoutes(access, engines).router)
        if server.console:
            app.include_router(console_router())
        allow_origins(app, server, is_private=access.is_private(self._http_socket))
        logged_app = RequestLog(
            app,
            logs=frontend.settings.log_requests,
            quiet_paths=server.disable_access_log_for_endpoints.replace(",", " ").split(),
        )
        http_server = serve_http(logged_app, self._http_socket, access.settings, clients)
        url = await self._exits.enter_async_context(http_server)
        # On exit, open streams fail before the HTTP server stops, so their clients are told why.
        self._exits.push_async_callback(frontend.drain, 0)
        if self._grpc_socket:
            from tailrace_gateway.grpc.server import serve_grpc  # slow to import, and optional

            grpc_server = serve_grpc(frontend, self._grpc_socket, access, self._budget, clients)
            say("gRPC", await self._exits.enter_async_context(grpc_server))
        self._exits.callback(self._stop_pipelines)
        gc.freeze()  # what start-up made stays for good, so collections need not scan it
        access.warn_if_open(self._http_socket)
        if server.console:
            say("Console", f"{url}/")
        say("Serving", f"{url}/v1")

    async def drain(self, frontend: Frontend) -> None:
        """Take no new work, and give open streams --shutdown-timeout to finish."""
        self._stop_pipelines()
        await frontend.drain(self._config.server.shutdown_timeout)

    def _gateway_id(self) -> str:
        if self._config.replies.gateway_id:
            return self._config.replies.gateway_id
        host = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname())[:64]
        port = self._http_socket.getsockname()[1]
        return f"{host}-{port}"

    def _stop_pipelines(self) -> None:
        """Call this before streams are failed, so that jobs move to another gateway instead."""
        if self._pipelines_task and not self._pipelines_task.cancelling():
            self._pipelines_task.cancel()
