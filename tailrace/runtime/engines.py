"""The engines that one command runs: one or more for each of its models."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from http import HTTPStatus

from prometheus_client import CollectorRegistry

from tailrace.runtime.lifecycle import running, wait_until
from tailrace.runtime.neighbours import EnginePlan
from tailrace_engine.core.process import Child
from tailrace_engine.messages import EngineInfo
from tailrace_engine.worker.launch import launch
from tailrace_engine.worker.worker import EngineWorker
from tailrace_gateway.frontend.catalog import Catalog
from tailrace_shared.bus.interface import EngineBus
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.telemetry.load_log import Loads
from tailrace_shared.telemetry.metrics import MergedRegistries
from tailrace_shared.v1.events_pb2 import Load

HEARTBEAT_WAIT_SECONDS = 2  # An engine in another process may keep an adapter listed for good.


class Engines:
    """All that it starts ends when `exits` is closed."""

    def __init__(
        self,
        exits: AsyncExitStack,
        make_bus: Callable[[CollectorRegistry], EngineBus],
        num_models: int = 1,
    ) -> None:
        self.metrics = MergedRegistries()
        self.workers: list[EngineWorker] = []
        self.catalog: Catalog | None = None  # of a gateway in this process
        self._exits = exits
        self._make_bus = make_bus
        self._num_models = num_models
        self._is_loading = True
        self._one_change_at_a_time = asyncio.Lock()

    def launch(self, plan: EnginePlan, spare: Child | None = None) -> EngineWorker:
        """Begin to load one engine. Pass a model's first to `start`, which adds any others."""
        labels = {}
        if self._num_models > 1:
            labels["model_name"] = plan.checkpoint.names[0]
        if plan.settings.data_parallel_size > 1:
            labels["engine"] = str(plan.share.replica)
        registry = self.metrics.add(**labels)
        bus = self._make_bus(registry)
        worker = launch(bus, plan.checkpoint, plan.settings, registry, plan.share, spare)
        self._exits.callback(worker.close)
        self._exits.push_async_callback(worker.drain)
        self._is_loading = True
        self.workers.append(worker)
        return worker

    async def start(self, plan: EnginePlan, first: EngineWorker) -> EngineInfo:
        """The others load after the first, so that they find its downloads and packed weights."""
        info = await first.ready()
        others = [
            self.launch(plan._replace(share=plan.share._replace(replica=replica)))
            for replica in range(1, plan.settings.data_parallel_size)
        ]
        for worker in others:
            await worker.ready()
        for worker in first, *others:
            await self._exits.enter_async_context(running(worker.run()))
        self._is_loading = False
        return info

    def is_alive(self) -> bool:
        return all(worker.is_alive() for worker in self.workers)

    def loads(self) -> dict[str, Loads]:
        by_model: dict[str, dict[str, Load]] = {}
        for index, worker in enumerate(self.workers):
            by_model.setdefault(worker.card.names[0], {})[str(index)] = worker.load
        return dict(by_model)

    def reset_prefix_cache(self) -> None:
        for worker in self.workers:
            worker.reset_prefix_cache()

    async def load_adapter(
        self, name: str, source: str, *, model: str | None = None, replaces: bool = False
    ) -> None:
        async with self._one_change_at_a_time:
            workers = self._workers_of(model)
            for other in self.workers:
                if other not in workers and name in (*other.card.names, *other.card.adapters):
                    raise RequestError(f"another model has the name {name!r}", "lora_name")
            # After a load that failed part of the way, only some engines have the adapter.
            is_partial = not all(name in worker.card.adapters for worker in workers)
            for worker in workers:
                await worker.adapters.load(name, source, replaces=replaces or is_partial)
            await self._until_gateway_knows(name, is_served=True)

    async def unload_adapter(self, name: str) -> None:
        async with self._one_change_at_a_time:
            self._check_loaded()
            holders = [worker for worker in self.workers if name in worker.card.adapters]
            if not holders:
                raise RequestError(
                    f"no adapter is named {name!r}", "lora_name", HTTPStatus.NOT_FOUND
                )
            for worker in holders:
                worker.adapters.unload(name)
            await self._until_gateway_knows(name, is_served=False)

    def _check_loaded(self) -> None:
        if self._is_loading:
            raise UnavailableError("the model is still loading")

    def _workers_of(self, model: str | None) -> list[EngineWorker]:
        self._check_loaded()
        candidates = [each for each in self.workers if not each.card.embeds] or self.workers
        chosen = [each for each in candidates if model is None or model in each.card.names]
        if len({worker.card.key for worker in chosen}) != 1:
            names = ", ".join(dict.fromkeys(worker.card.names[0] for worker in candidates))
            raise RequestError(f"model must be one of: {names}", "model")
        return chosen

    async def _until_gateway_knows(self, adapter: str, *, is_served: bool) -> None:
        """Through Kafka, it hears of a change only with the next heartbeat."""
        catalog = self.catalog
        if catalog:
            await wait_until(
                lambda: is_served == any(each.name == adapter for each in catalog.listings()),
                HEARTBEAT_WAIT_SECONDS,
            )
