"""Runs the embedded stack on a thread of its own, for `LLM`, whose callers do not await."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tailrace.runtime.embedded import OFFLINE_LIFETIME, embedded_stack
from tailrace.runtime.keywords import take_settings
from tailrace.runtime.lifecycle import first_startup_error
from tailrace_engine.settings import EngineSettings
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

T = TypeVar("T")


class BackgroundStack:
    """The constructor returns once the model is loaded. `keywords` are the flags of `serve`."""

    def __init__(self, model: str, keywords: dict[str, Any]) -> None:
        model_settings = take_settings(ModelSettings, keywords)
        self._engine_settings = take_settings(EngineSettings, keywords)
        self._frontend_settings = take_settings(FrontendSettings, keywords).offline()
        if keywords:
            raise TypeError(f"LLM() does not support {', '.join(keywords)}")
        self.checkpoint = Checkpoint.find(model, model_settings)
        self._started = Future[Frontend]()
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        try:
            self.frontend = self._started.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` on the stack's thread, and wait for its result."""
        if self._serving.done():
            raise RuntimeError("this LLM is closed, or its engine could not be restarted")
        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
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
                self._started.set_result(stack.frontend)
                await asyncio.Future()  # until `close` cancels this task
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(first_startup_error(error) or error)
