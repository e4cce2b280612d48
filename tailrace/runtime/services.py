"""The three ways to run: a gateway, an engine, or one of each."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import AsyncExitStack, closing

from prometheus_client import CollectorRegistry, ProcessCollector

from tailrace.runtime.arguments import find_models
from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace.runtime.gateway import Gateway
from tailrace.runtime.lifecycle import running, until_signalled
from tailrace.runtime.report import describe, say
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.launch import launch
from tailrace_gateway.access import Access
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.http.base import base_app
from tailrace_gateway.http.server import serve_http
from tailrace_gateway.ports import bind
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.engine.bus import KafkaEngineBus
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import watch

# How long a start waits to be able to serve before it opens its port anyway and says what it lacks.
PATIENCE_SECONDS = 15


def observe(
    stack: AsyncExitStack, name: str, common: ServiceConfig, connection: Connection | None
) -> CollectorRegistry:
    stack.enter_context(tracing.configure(name, common.telemetry.otlp_traces_endpoint))
    ProcessCollector(registry=(registry := CollectorRegistry()))
    watch(registry, "tailrace:tasks", "On the event loop.", lambda: len(asyncio.all_tasks()))
    if connection:
        watch(registry, "tailrace:dead_letters_total", "Written.", lambda: connection.dead_letters)
        watch(
            registry,
            "tailrace:kafka_losses_total",
            "Times that a topic was deleted, or lost records that were not yet read.",
            lambda: connection.losses,
        )
        watch(registry, "tailrace:kafka_up", "0 after a failure.", lambda: not connection.problem)
    return registry


async def serve(
    model: str,
    common: ServiceConfig,
    config: GatewayConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
) -> None:
    connection = Connection(common.kafka) if common.kafka.kafka else None
    async with AsyncExitStack() as stack:
        registry = observe(stack, "tailrace", common, connection)
        front = Gateway(stack, common, config, registry)
        checkpoint = Checkpoint.find(model, common.source)
        memory = MemoryBus(common.lifetime)
        bus = KafkaEngineBus(connection, common.lifetime, intake) if connection else memory
        if isinstance(bus, KafkaEngineBus):
            bus.publish(registry)
        worker = stack.enter_context(closing(launch(bus, checkpoint, settings, registry)))
        front.load([checkpoint])  # while the model loads in the core's process
        describe(checkpoint, await worker.ready())
        await stack.enter_async_context(running(worker.run()))
        if connection:
            await front.use_kafka(connection)
        else:
            front.use(memory)
        await wait_until(lambda: front.ready() or bool(connection and connection.problem))
        await front.open(worker.is_alive)
        await until_signalled(front.drain)


async def gateway(models: list[str], common: ServiceConfig, config: GatewayConfig) -> None:
    connection = Connection(common.kafka)
    async with AsyncExitStack() as stack:
        front = Gateway(
            stack, common, config, observe(stack, "tailrace-gateway", common, connection)
        )
        front.load(find_models(models, common.source))
        await front.use_kafka(connection)
        await front.open()
        await until_signalled(front.drain)


async def engine(
    model: str,
    port: int | None,
    common: ServiceConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
) -> None:
    connection, access = Connection(common.kafka), Access(common.access)
    bus = KafkaEngineBus(connection, common.lifetime, intake)

    def readiness() -> tuple[bool, Json]:
        problem = "the core is loading or stalled" if worker.load.stalled else bus.problem
        return not problem, {"status": "unavailable" if problem else "ok", "error": problem}

    async def announce() -> None:
        await bus.joined.wait()
        say("Serving", f"{checkpoint.key()} from Kafka at {common.kafka.kafka}")

    async with AsyncExitStack() as stack:
        registry = observe(stack, "tailrace-engine", common, connection)
        bus.publish(registry)
        listener = None if port is None else stack.enter_context(bind(common.access.host, port))
        checkpoint = Checkpoint.find(model, common.source)
        worker = stack.enter_context(closing(launch(bus, checkpoint, settings, registry)))
        if listener:
            app = base_app(access, registry, readiness, worker.is_alive)
            server = serve_http(app, listener, common.access, common.clients)
            url = await stack.enter_async_context(server)
            say("Metrics", f"{url}/metrics")
        describe(checkpoint, await worker.ready())
        gc.freeze()
        async with running(worker.run()), running(announce()):
            await until_signalled()


async def wait_until(condition: Callable[[], bool]) -> None:
    deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while not condition() and asyncio.get_running_loop().time() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
