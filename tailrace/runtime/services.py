"""The three services: `tailrace gateway`, `tailrace engine`, and `tailrace serve` for both."""

import asyncio
import gc
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing

from prometheus_client import CollectorRegistry, ProcessCollector

from tailrace.runtime.checkpoints import find_checkpoints
from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace.runtime.gateway import Gateway
from tailrace.runtime.lifecycle import hide_torch, running, until_signalled
from tailrace.runtime.neighbours import plan_engines
from tailrace.runtime.report import describe_engine, say
from tailrace_engine.core.process import Child
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.launch import launch
from tailrace_engine.worker.worker import EngineWorker
from tailrace_gateway.access import Access
from tailrace_gateway.frontend.catalog import Model, load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.http.base import Readiness, base_app
from tailrace_gateway.http.server import serve_http
from tailrace_gateway.ports import bind
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.engine.bus import KafkaEngineBus
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import MergedRegistries, watch

# How long `serve --kafka` waits to hear from its own engine. Then it opens its port anyway, and
# /health says what is missing.
ENGINE_WAIT_SECONDS = 15


async def serve(
    model_names: Sequence[str],
    service: ServiceConfig,
    config: GatewayConfig,
    engine_settings: EngineSettings,
    intake: IntakeSettings,
    spare: Child | None = None,
) -> None:
    """Run a gateway and an engine for each model, joined in memory, or else through --kafka.

    The `spare` process becomes the first engine's core.
    """
    hide_torch(service.model)
    connection = Connection(service.kafka) if service.kafka.kafka else None
    async with AsyncExitStack() as exits:
        registry = start_telemetry(exits, "tailrace", service, connection)
        gateway = Gateway(exits, service, config, registry)
        checkpoints = find_checkpoints(model_names, service.model)
        registries = MergedRegistries()
        registry.register(registries)
        memory_bus = MemoryBus(service.lifetime)
        models: dict[Checkpoint, Model] = {}
        workers: list[EngineWorker] = []
        for checkpoint, settings, share in plan_engines(checkpoints, engine_settings):
            own_registry = (
                registry if len(checkpoints) == 1 else registries.add(checkpoint.names[0])
            )
            bus: EngineBus = memory_bus
            if connection:
                bus = KafkaEngineBus(connection, service.lifetime, intake)
                bus.publish(own_registry)
            worker = launch(
                bus, checkpoint, settings, own_registry, share, None if workers else spare
            )
            exits.callback(worker.close)
            models[checkpoint] = load_model(checkpoint, config.frontend)  # while the weights load
            describe_engine(checkpoint, await worker.ready())
            await exits.enter_async_context(running(worker.run()))
            workers.append(worker)

        listed = [models[checkpoint] for checkpoint in checkpoints]
        if connection:
            frontend = await gateway.connect_to_kafka(connection, listed)
        else:
            frontend = Frontend(memory_bus, listed, config.frontend, service.lifetime, registry)
        is_ready = frontend.catalog.is_ready
        await wait_until(
            lambda: all(map(is_ready, listed)) or bool(connection and connection.problem)
        )
        await gateway.open(frontend, is_alive=lambda: all(each.is_alive() for each in workers))
        await until_signalled(lambda: gateway.drain(frontend))


async def run_gateway(
    model_names: Sequence[str], service: ServiceConfig, config: GatewayConfig
) -> None:
    hide_torch(service.model)
    connection = Connection(service.kafka)
    async with AsyncExitStack() as exits:
        registry = start_telemetry(exits, "tailrace-gateway", service, connection)
        gateway = Gateway(exits, service, config, registry)
        checkpoints = find_checkpoints(model_names, service.model)
        models = [load_model(checkpoint, config.frontend) for checkpoint in checkpoints]
        frontend = await gateway.connect_to_kafka(connection, models)
        await gateway.open(frontend)
        await until_signalled(lambda: gateway.drain(frontend))


async def run_engine(
    model_name: str,
    port: int | None,
    service: ServiceConfig,
    settings: EngineSettings,
    intake: IntakeSettings,
) -> None:
    """Run an engine. With a `port` it serves metrics and probes, even while the model loads."""
    connection = Connection(service.kafka)
    access = Access(service.access)
    bus = KafkaEngineBus(connection, service.lifetime, intake)

    def readiness() -> Readiness:
        problem = "the core is loading or stalled" if worker.load.stalled else bus.problem
        status = "unavailable" if problem else "ok"
        return Readiness(is_ready=not problem, report={"status": status, "error": problem})

    async def announce() -> None:
        await bus.joined.wait()
        say("Serving", f"{checkpoint.key()} from Kafka at {service.kafka.kafka}")

    async with AsyncExitStack() as exits:
        registry = start_telemetry(exits, "tailrace-engine", service, connection)
        bus.publish(registry)
        listener = None if port is None else exits.enter_context(bind(service.access.host, port))
        checkpoint = Checkpoint.find(model_name, service.model)
        worker = exits.enter_context(closing(launch(bus, checkpoint, settings, registry)))
        if listener:
            app = base_app(access, registry, check_readiness=readiness, is_alive=worker.is_alive)
            server = serve_http(app, listener, service.access, service.clients)
            url = await exits.enter_async_context(server)
            say("Metrics", f"{url}/metrics")
        describe_engine(checkpoint, await worker.ready())
        gc.freeze()  # what start-up made stays for good, so collections need not scan it
        async with running(worker.run()), running(announce()):
            await until_signalled()


def start_telemetry(
    exits: AsyncExitStack, name: str, service: ServiceConfig, connection: Connection | None
) -> CollectorRegistry:
    """Start tracing, and return a registry with the metrics that every service has."""
    exits.enter_context(tracing.configure(name, service.telemetry.otlp_traces_endpoint))
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    watch(registry, "tailrace:tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))
    if connection:
        watch(
            registry,
            "tailrace:dead_letters_total",
            "Records that this process has written to the dead-letter topic.",
            lambda: connection.dead_letters,
        )
        watch(
            registry,
            "tailrace:kafka_losses_total",
            "Times that a topic was deleted, or lost records that were not yet read.",
            lambda: connection.losses,
        )
        watch(
            registry,
            "tailrace:kafka_up",
            "1 while Kafka answers, and 0 from a failure until the next success.",
            lambda: not connection.problem,
        )
    return registry


async def wait_until(condition: Callable[[], bool]) -> None:
    """Return once the condition holds, or after ENGINE_WAIT_SECONDS."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + ENGINE_WAIT_SECONDS
    while not condition() and loop.time() < deadline:  # noqa: ASYNC110 - only during start-up
        await asyncio.sleep(0.01)
