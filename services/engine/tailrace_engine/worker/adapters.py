"""Keeps track of the adapters that an engine serves, as they are loaded and unloaded."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import structlog

from tailrace_engine.fingerprint import Fingerprints, adapter_fingerprint
from tailrace_engine.messages import AdapterResult, SetAdapter
from tailrace_shared.checkpoint import fetch_adapter
from tailrace_shared.errors import RequestError, StartupError, UnavailableError
from tailrace_shared.v1.events_pb2 import ModelCard

log = structlog.get_logger()

RESTARTING = "the engine's core is restarting"


@dataclass(eq=False)
class LoadedAdapter:
    name: str
    number: int  # by which the core knows it; no other adapter ever gets it
    source: str
    fingerprint: str
    num_requests: int = 0


class AdapterTable:
    """An adapter that is unloaded or replaced stays in the core until its last request ends."""

    def __init__(
        self,
        card: ModelCard,
        sources: Mapping[str, str],
        fingerprints: Fingerprints,
        send: Callable[[SetAdapter], None],
    ) -> None:
        """Every core starts with `sources`. The table keeps the adapters of `card` up to date."""
        self._card = card
        self._send = send
        self._numbers = itertools.count(1)
        self._first = [
            LoadedAdapter(name, next(self._numbers), source, fingerprints.adapters.get(name, ""))
            for name, source in sources.items()
        ]
        self._in_core = list(self._first)
        self._by_name = {adapter.name: adapter for adapter in self._first}
        self._loading: dict[int, asyncio.Future[str]] = {}  # by number; each gets its error
        self._one_at_a_time = asyncio.Lock()
        self._core_is_up = True

    def hold(self, name: str) -> LoadedAdapter:
        """Keep an adapter in the core for a request, which must `release` it."""
        adapter = self._by_name[name]
        adapter.num_requests += 1
        return adapter

    def is_current(self, adapter: LoadedAdapter) -> bool:
        return self._by_name.get(adapter.name) is adapter

    def release(self, adapter: LoadedAdapter) -> None:
        adapter.num_requests -= 1
        self._free_if_unused(adapter)

    async def load(self, name: str, source: str, *, replaces: bool = False) -> None:
        """Return once requests can name the adapter, or raise RequestError."""
        async with self._one_at_a_time:
            self._check_name(name, replaces=replaces)
            number = next(self._numbers)
            try:
                folder = str(await asyncio.to_thread(fetch_adapter, source))
                await self._load_into_core(number, folder)
                base = self._card.fingerprint
                fingerprint = await asyncio.to_thread(adapter_fingerprint, base, folder)
            except StartupError as error:
                raise RequestError(str(error), "lora_path") from None
            # A core that died meanwhile has taken the adapter with it.
            if self._loading.pop(number, None) is None:
                raise UnavailableError(RESTARTING)
            replaced = self._by_name.get(name)
            self._by_name[name] = LoadedAdapter(name, number, folder, fingerprint)
            self._in_core.append(self._by_name[name])
            if replaced:
                self._free_if_unused(replaced)
            self._update_card()

    def unload(self, name: str) -> None:
        self._free_if_unused(self._by_name.pop(name))
        self._update_card()

    def on_results(self, results: Iterable[AdapterResult]) -> None:
        for number, error in results:
            if number in self._loading:
                self._loading[number].set_result(error)
            elif error:  # Its requests would silently get the base model's answers.
                raise StartupError(f"a new core could not load an adapter again: {error}")

    def on_core_died(self) -> None:
        self._core_is_up = False
        for loaded in self._loading.values():
            if not loaded.done():
                loaded.set_exception(UnavailableError(RESTARTING))
        self._loading.clear()

    async def restore(self) -> list[LoadedAdapter]:
        """Give a new core the last one's adapters. Return those whose files have changed since."""
        later = [adapter for adapter in self._in_core if adapter not in self._first]
        lost = [each for each in later if not await asyncio.to_thread(self._is_unchanged, each)]
        for adapter in lost:
            log.error("an adapter's files have changed, so it is unloaded", adapter=adapter.name)
            if self.is_current(adapter):
                del self._by_name[adapter.name]
        self._in_core = [adapter for adapter in self._in_core if adapter not in lost]
        self._update_card()
        for adapter in self._first:
            if adapter not in self._in_core:
                self._send(SetAdapter(adapter.number, None))
        for adapter in later:
            if adapter in self._in_core:
                self._send(SetAdapter(adapter.number, adapter.source))
        self._core_is_up = True
        return lost

    def _check_name(self, name: str, *, replaces: bool) -> None:
        if self._card.embeds:
            raise RequestError("an embedding model or a classifier cannot take adapters")
        if name in self._card.names:
            raise RequestError(f"{name!r} is the model's own name: choose another", "lora_name")
        if name in self._by_name and not replaces:
            raise RequestError(
                f"the adapter {name!r} has already been loaded: set load_inplace to replace it",
                "lora_name",
            )

    async def _load_into_core(self, number: int, folder: str) -> None:
        if not self._core_is_up:
            raise UnavailableError(RESTARTING)
        self._loading[number] = asyncio.get_running_loop().create_future()
        self._send(SetAdapter(number, folder))
        error = await asyncio.shield(self._loading[number])
        if error:
            self._loading.pop(number, None)
            raise StartupError(error)

    def _is_unchanged(self, adapter: LoadedAdapter) -> bool:
        try:
            fingerprint = adapter_fingerprint(self._card.fingerprint, adapter.source)
        except Exception:  # the files may hold anything by now
            return False
        return fingerprint == adapter.fingerprint

    def _free_if_unused(self, adapter: LoadedAdapter) -> None:
        is_wanted = adapter.num_requests or self._by_name.get(adapter.name) is adapter
        if is_wanted or adapter not in self._in_core:
            return
        self._in_core.remove(adapter)
        if self._core_is_up:
            self._send(SetAdapter(adapter.number, None))

    def _update_card(self) -> None:
        self._card.adapters[:] = self._by_name
        self._card.adapter_fingerprints.clear()
        for name, adapter in self._by_name.items():
            self._card.adapter_fingerprints[name] = adapter.fingerprint
