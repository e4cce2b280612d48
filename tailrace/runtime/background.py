"""Runs the embedded stack on a thread of its own, for `LLM`, whose callers do not await."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tailrace.lora.request import LoRARequest
from tailrace.runtime.embedded import OFFLINE_LIFETIME, EmbeddedStack, embedded_stack
from tailrace.runtime.keywords import setting_names, take_settings
from tailrace.runtime.lifecycle import first_startup_error
from tailrace.vllm_flags.resolve import FlagError, resolve
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

T = TypeVar("T")
KEYWORDS = [
    name
    for settings_class in (ModelSettings, EngineSettings, FrontendSettings)
    for name in setting_names(settings_class)
]


class BackgroundStack:
    """The constructor returns once the model is loaded. `keywords` are the flags of `serve`."""

    def __init__(self, model: str, keywords: dict[str, Any]) -> None:
        try:
            keywords = resolve(keywords, KEYWORDS, spell=str)
        except FlagError as error:
            raise TypeError(str(error)) from None
        model_settings = take_settings(ModelSettings, keywords)
        self._engine_settings = take_settings(EngineSettings, keywords)
        self._frontend_settings = take_settings(FrontendSettings, keywords).offline()
        self.checkpoint = Checkpoint.find(model, model_settings)
        self._started = Future[EmbeddedStack]()
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        try:
            stack = self._started.result()
        except BaseException:
            self.close()
            raise
        self.frontend = stack.frontend
        self.model = stack.model
        self.engines = stack.engines
        self._loaded: dict[
            str, tuple[int, str]
        ] = {}  # the id and path of each LoRARequest, by name
        self._one_load_at_a_time = asyncio.Lock()

    @property
    def is_running(self) -> bool:
        return not self._serving.done()

    def submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Start `work` on the stack's thread."""
        if not self.is_running:
            raise RuntimeError("this LLM is closed, or its engine could not be restarted")
        return asyncio.run_coroutine_threadsafe(work(), self._loop)

    async def provide(self, adapter: LoRARequest) -> None:
        """Load the adapter unless it is loaded. It must run on the stack's thread."""
        identity = adapter.lora_int_id, str(adapter.lora_path)
        async with self._one_load_at_a_time:
            is_loaded = self._loaded.get(adapter.lora_name) == identity and not adapter.load_inplace
            if adapter.lora_path and not is_loaded:
                source = str(adapter.lora_path)
                await self.engines.load_adapter(adapter.lora_name, source, replaces=True)
                self._loaded[adapter.lora_name] = identity

    async def reset_prefix_cache(self) -> bool:
        self.engines.reset_prefix_cache()
        return True

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` on the stack's thread, and wait for its result."""
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C interrupts only the wait, and must stop the work too

    def close(self) -> None:
        if not self._serving.done():
            self._loop.call_soon_threadsafe(self._serving.cancel)
        # The garbage collector may close an LLM on any thread, including this one's own.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._serving]))

    async def _serve(self) -> None:
        try:
            async with embedded_stack(
                self.checkpoint,
                engine_settings=self._engine_settings,
                frontend_settings=self._frontend_settings,
                lifetime=OFFLINE_LIFETIME,
            ) as stack:
                self._started.set_result(stack)
                await asyncio.Future()  # until `close` cancels this task
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(first_startup_error(error) or error)
