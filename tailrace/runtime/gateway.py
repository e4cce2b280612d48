"""Wires a Frontend to its bus and its doors."""

import asyncio
import gc
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from prometheus_client import CollectorRegistry

from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace.runtime.lifecycle import hide_torch, running
from tailrace.runtime.report import say
from tailrace_gateway.access import Access
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import MemoryBudget
from tailrace_gateway.http.app import Routes
from tailrace_gateway.http.base import base_app
from tailrace_gateway.http.health import readiness
from tailrace_gateway.http.server import serve_http
from tailrace_gateway.pipelines.service import Pipelines
from tailrace_gateway.ports import bind
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.gateway.bus import KafkaGatewayBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.telemetry.metrics import watch


class Gateway:
    """Claims its ports at once, so that a clash shows before any model loads."""

    def __init__(
        self,
        stack: AsyncExitStack,
        common: ServiceConfig,
        config: GatewayConfig,
        registry: CollectorRegistry,
    ) -> None:
        self._stack, self._common, self._config = stack, common, config
        self._registry, self._access = registry, Access(common.access)
        host, grpc_port = common.access.host, config.server.grpc_port
        self._http = stack.enter_context(bind(host, config.server.port))
        self._grpc = None
        if grpc_port is not None:
            self._grpc = stack.enter_context(bind(host, grpc_port, "--grpc-port"))
        self._budget = MemoryBudget(config.server.max_buffered_bytes)
        watch(
            registry,
            "tailrace:buffered_bytes",
            "Held by open calls, of --max-buffered-bytes.",
            lambda: self._budget.limit - self._budget.free,
        )
        self._pipelines: asyncio.Task[None] | None = None
        self._problem: Callable[[], str | None] = lambda: None

    def load(self, checkpoints: Sequence[Checkpoint]) -> None:
        hide_torch(self._common.source)
        self._models = [load_model(each, self._config.frontend) for each in checkpoints]

    def use(self, bus: GatewayBus) -> None:
        self._frontend = Frontend(
            bus, self._models, self._config.frontend, self._common.lifetime, self._registry
        )

    async def use_kafka(self, connection: Connection) -> None:
        replies, keys = self._config.replies, [model.key for model in self._models]
        host = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname())[:64]
        name = replies.gateway_id or f"{host}-{self._http.getsockname()[1]}"
        bus = KafkaGatewayBus(connection, self._common.lifetime, keys, name, replies.pool_size)
        self.use(bus)
        bus.replies.publish(self._registry)
        await self._stack.enter_async_context(running(bus.run()))
        await self._stack.enter_async_context(running(self._frontend.catalog.watch()))
        if self._config.pipelines.pipelines:
            door = Pipelines(self._frontend, connection, bus.watch, self._config.pipelines)
            self._problem = lambda: door.problem
            watch(self._registry, "tailrace:jobs_waiting", "In Kafka.", lambda: door.backlog)
            self._pipelines = await self._stack.enter_async_context(running(door.run()))

    def ready(self) -> bool:
        return all(map(self._frontend.catalog.is_ready, self._models))

    async def open(self, live: Callable[[], bool] = lambda: True) -> None:
        frontend, access = self._frontend, self._access
        app = base_app(
            access, self._registry, lambda: readiness(frontend.catalog, self._problem()), live
        )
        clients = self._common.clients
        app.include_router(Routes(frontend, access, self._budget).router)
        url = await self._stack.enter_async_context(
            serve_http(app, self._http, access.settings, clients)
        )
        self._stack.push_async_callback(frontend.drain, 0)
        if self._grpc:
            from tailrace_gateway.grpc.server import serve_grpc

            address = await self._stack.enter_async_context(
                serve_grpc(frontend, self._grpc, access, self._budget, clients)
            )
            say("gRPC", address)
        self._stack.callback(self._stop_pipelines)
        gc.freeze()
        access.warn_if_open(self._http)
        say("Serving", f"{url}/v1")

    async def drain(self) -> None:
        self._stop_pipelines()
        await self._frontend.drain(self._config.server.shutdown_timeout)

    def _stop_pipelines(self) -> None:
        """Before streams are failed: jobs go to another gateway instead of getting errors."""
        if self._pipelines and not self._pipelines.cancelling():
            self._pipelines.cancel()
