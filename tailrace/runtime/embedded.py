"""A Frontend and an engine on a thread of their own, for callers that do not await."""

import asyncio
import json
import threading
import typing
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing
from dataclasses import fields
from typing import Any, Literal, TypeVar

from tailrace.runtime.lifecycle import first_startup_error, running
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.launch import launch
from tailrace_gateway.frontend.catalog import load_model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.settings import FrontendSettings, LimitSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import PATIENT, ModelSettings, parse_size

T = TypeVar("T")


def take(group: Any, flags: dict[str, Any]) -> Any:
    """The settings that `flags` has for `group`, as Python would give them."""
    values = {}
    for field in fields(group):
        if (value := flags.pop(field.name, None)) is None:
            continue
        if typing.get_origin(field.type) is tuple:
            pairs = [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value
            value = (pairs,) if isinstance(pairs, str) else tuple(pairs)
        elif typing.get_origin(field.type) is Literal:
            if (value := str(value).removeprefix("torch.")) not in (
                known := typing.get_args(field.type)
            ):
                raise ValueError(f"{field.name} must be one of {', '.join(known)}, not {value!r}")
        elif isinstance(value, dict):
            value = json.dumps(value)
        elif field.metadata.get("size"):
            value = parse_size(str(value))
        values[field.name] = value
    return group(**values)


class Embedded:
    def __init__(self, model: str, flags: dict[str, Any]) -> None:
        source, engine = take(ModelSettings, flags), take(EngineSettings, flags)
        flags["limits"] = take(LimitSettings, flags)
        settings = take(FrontendSettings, flags).offline()
        for name in flags:
            raise TypeError(f"LLM() does not support {name}")
        self.checkpoint = Checkpoint.find(model, source)
        self._loop, self._ready = asyncio.new_event_loop(), Future[Frontend]()
        self._main = self._loop.create_task(self._serve(engine, settings))
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        try:
            self.frontend = self._ready.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._main.done():
            raise RuntimeError("this LLM is closed, or its engine could not be restarted")
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def close(self) -> None:
        if not self._main.done():
            self._loop.call_soon_threadsafe(self._main.cancel)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._main]))

    async def _serve(self, engine: EngineSettings, settings: FrontendSettings) -> None:
        try:
            with closing(launch(bus := MemoryBus(PATIENT), self.checkpoint, engine)) as worker:
                frontend = Frontend(bus, [load_model(self.checkpoint, settings)], settings, PATIENT)
                await worker.ready()
                try:
                    async with running(worker.run()):
                        await bus.serving.wait()
                        self._ready.set_result(frontend)
                        await asyncio.Future()
                finally:
                    await frontend.drain(0)
        except Exception as error:
            if self._ready.done():
                raise
            self._ready.set_exception(first_startup_error(error) or error)
