"""Wires gateways, engines and buses together."""

import asyncio
import gc
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing

from tailrace.arguments import find_models
from tailrace.config import CommonConfig, GatewayConfig
from tailrace.lifecycle import running, until_signalled
from tailrace.report import describe, say
from tailrace_engine.launch import launch
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.frontend.frontend import Frontend, load_model
from tailrace_gateway.http.server import serve_http
from tailrace_gateway.pipelines.door import Pipelines
from tailrace_gateway.ports import address_of, bind
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.bus.kafka.connection import Connection
from tailrace_shared.bus.kafka.engine_bus import KafkaEngineBus
from tailrace_shared.bus.kafka.gateway_bus import KafkaGatewayBus
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint

# How long a start waits to be able to serve before it opens its port anyway and says what it lacks.
PATIENCE_SECONDS = 15


class Gateway:
    """Claims its ports at once, so that a clash shows before any model loads."""

    def __init__(self, stack: AsyncExitStack, common: CommonConfig, config: GatewayConfig) -> None:
        self._stack, self._common, self._config = stack, common, config
        host, grpc_port = config.server.host, config.server.grpc_port
        self._http = stack.enter_context(bind(host, config.server.port))
        self._grpc = None
        if grpc_port is not None:
            self._grpc = stack.enter_context(bind(host, grpc_port, "--grpc-port"))
        self._pipelines: asyncio.Task[None] | None = None

    def load(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._models = [load_model(each, self._config.frontend) for each in checkpoints]

    def use(self, bus: GatewayBus) -> None:
        self._frontend = Frontend(bus, self._models, self._config.frontend, self._common.lifetime)

    async def use_kafka(self, connection: Connection) -> None:
        replies, keys = self._config.replies, [model.key for model in self._models]
        host = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname())[:64]
        name = replies.gateway_id or f"{host}-{self._http.getsockname()[1]}"
        bus = KafkaGatewayBus(connection, self._common.lifetime, keys, name, replies.pool_size)
        self.use(bus)
        await self._stack.enter_async_context(running(bus.run()))
        if self._config.pipelines.pipelines:
            door = Pipelines(self._frontend, connection, bus.topics, self._config.pipelines)
            self._pipelines = await self._stack.enter_async_context(running(door.run()))

    def ready(self) -> bool:
        return all(map(self._frontend.max_model_len, self._models))

    async def open(self) -> None:
        await self._stack.enter_async_context(serve_http(self._frontend, self._http))
        if self._grpc:
            from tailrace_gateway.grpc.server import serve_grpc

            address = await self._stack.enter_async_context(serve_grpc(self._frontend, self._grpc))
            say("gRPC", address)
        self._stack.callback(self._stop_pipelines)
        gc.freeze()
        say("Serving", f"http://{address_of(self._http)}/v1")

    async def drain(self) -> None:
        self._stop_pipelines()
        await self._frontend.drain(self._config.server.shutdown_timeout)

    def _stop_pipelines(self) -> None:
        """Before streams are failed: jobs go to another gateway instead of getting errors."""
        if self._pipelines and not self._pipelines.cancelling():
            self._pipelines.cancel()


async def serve(
    model: str,
    common: CommonConfig,
    config: GatewayConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
) -> None:
    async with AsyncExitStack() as stack:
        front = Gateway(stack, common, config)
        checkpoint = Checkpoint.find(model, common.source)
        connection = Connection(common.kafka) if common.kafka.kafka else None
        memory = MemoryBus(common.lifetime)
        bus = KafkaEngineBus(connection, common.lifetime, intake) if connection else memory
        worker = stack.enter_context(closing(launch(bus, checkpoint, settings)))
        front.load([checkpoint])  # while the model loads in the core's process
        describe(checkpoint, await worker.ready())
        await stack.enter_async_context(running(worker.run()))
        if connection:
            await front.use_kafka(connection)
        else:
            front.use(memory)
        await wait_until(lambda: front.ready() or bool(connection and connection.problem))
        await front.open()
        await until_signalled(front.drain)


async def gateway(models: list[str], common: CommonConfig, config: GatewayConfig) -> None:
    connection = Connection(common.kafka)
    async with AsyncExitStack() as stack:
        front = Gateway(stack, common, config)
        front.load(find_models(models, common.source))
        await front.use_kafka(connection)
        await front.open()
        await until_signalled(front.drain)


async def engine(
    model: str, common: CommonConfig, settings: EngineSettings, intake: IntakeSettings
) -> None:
    bus = KafkaEngineBus(Connection(common.kafka), common.lifetime, intake)
    checkpoint = Checkpoint.find(model, common.source)

    async def announce() -> None:
        await bus.joined.wait()
        say("Serving", f"{checkpoint.key()} from Kafka at {common.kafka.kafka}")

    with closing(launch(bus, checkpoint, settings)) as worker:
        describe(checkpoint, await worker.ready())
        gc.freeze()
        async with running(worker.run()), running(announce()):
            await until_signalled()


async def wait_until(condition: Callable[[], bool]) -> None:
    deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while not condition() and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
