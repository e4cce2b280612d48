"""The three services: `tailrace gateway`, `tailrace engine`, and `tailrace serve` for both."""

import asyncio
import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack

from prometheus_client import CollectorRegistry, ProcessCollector

from tailrace.runtime.checkpoints import find_checkpoints
from tailrace.runtime.config import GatewayConfig, ServiceConfig
from tailrace.runtime.engines import Engines
from tailrace.runtime.gateway import Gateway
from tailrace.runtime.lifecycle import hide_torch, running, until_signalled, wait_until
from tailrace.runtime.neighbours import EnginePlan, plan_engines
from tailrace.runtime.report import describe_engine, say
from tailrace_engine.core.process import Child
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.access import Access
from tailrace_gateway.frontend.catalog import Model, load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.http.adapters import AdapterRoutes
from tailrace_gateway.http.base import Readiness, base_app
from tailrace_gateway.http.request_log import RequestLog
from tailrace_gateway.http.server import serve_http
from tailrace_gateway.ports import bind
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.engine.bus import KafkaEngineBus
from tailrace_shared.bus.kafka.settings import IntakeSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.load_log import Loads, log_load
from tailrace_shared.telemetry.metrics import watch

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
        memory_bus = MemoryBus(service.lifetime)

        def make_bus(own_registry: CollectorRegistry) -> EngineBus:
            if not connection:
                return memory_bus
            bus = KafkaEngineBus(connection, service.lifetime, intake)
            bus.publish(own_registry)
            return bus

        engines = Engines(exits, make_bus, num_models=len(checkpoints))
        registry.register(engines.metrics)
        models: dict[Checkpoint, Model] = {}
        for plan in plan_engines(checkpoints, engine_settings):
            first = engines.launch(plan, None if engines.workers else spare)
            # The tokenizer loads while the weights do.
            models[plan.checkpoint] = load_model(plan.checkpoint, config.frontend)
            describe_engine(plan.checkpoint, await engines.start(plan, first), plan.settings)

        listed = [models[checkpoint] for checkpoint in checkpoints]
        if connection:
            frontend = await gateway.connect_to_kafka(connection, listed)
        else:
            frontend = Frontend(memory_bus, listed, config.frontend, service.lifetime, registry)
        catalog = frontend.catalog
        engines.catalog = catalog
        await wait_until(
            lambda: all(map(catalog.is_ready, listed)) or bool(connection and connection.problem),
            ENGINE_WAIT_SECONDS,
        )
        await gateway.open(frontend, engines)
        await start_load_log(exits, service, engines.loads)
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
        await start_load_log(exits, service, frontend.catalog.loads)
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
    buses: list[KafkaEngineBus] = []

    def make_bus(registry: CollectorRegistry) -> EngineBus:
        buses.append(KafkaEngineBus(connection, service.lifetime, intake))
        buses[-1].publish(registry)
        return buses[-1]

    def readiness() -> Readiness:
        """Of several engines, one that works is enough."""
        problems = [
            "the core is loading or stalled" if worker.load.stalled else bus.problem
            for worker, bus in zip(engines.workers, buses, strict=True)
        ]
        problem = problems[0] if all(problems) else None
        status = "unavailable" if problem else "ok"
        return Readiness(is_ready=not problem, report={"status": status, "error": problem})

    async def announce() -> None:
        for bus in buses:
            await bus.joined.wait()
        say("Serving", f"{checkpoint.key()} from Kafka at {service.kafka.kafka}")

    async with AsyncExitStack() as exits:
        registry = start_telemetry(exits, "tailrace-engine", service, connection)
        engines = Engines(exits, make_bus)
        registry.register(engines.metrics)
        listener = None if port is None else exits.enter_context(bind(service.access.host, port))
        checkpoint = Checkpoint.find(model_name, service.model)
        plan = EnginePlan(checkpoint, settings)
        first = engines.launch(plan)
        if listener:
            app = base_app(access, registry, check_readiness=readiness, is_alive=engines.is_alive)
            app.include_router(AdapterRoutes(access, engines).router)
            server = serve_http(RequestLog(app), listener, service.access, service.clients)
            url = await exits.enter_async_context(server)
            say("Metrics", f"{url}/metrics")
        describe_engine(checkpoint, await engines.start(plan, first), settings)
        gc.freeze()  # what start-up made stays for good, so collections need not scan it
        await start_load_log(exits, service, engines.loads)
        async with running(announce()):
            await until_signalled()


async def start_load_log(
    exits: AsyncExitStack, service: ServiceConfig, read: Callable[[], Mapping[str, Loads]]
) -> None:
    settings = service.telemetry
    if settings.log_stats:
        await exits.enter_async_context(running(log_load(read, settings.log_stats_interval)))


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
