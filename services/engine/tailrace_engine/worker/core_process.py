"""The worker's handle on its core's process."""

import asyncio
import contextlib
import logging
from collections import deque
from functools import partial
from typing import Any

from tailrace_engine.core import ipc
from tailrace_engine.core.main import CoreFactory, run_core
from tailrace_engine.core.process import Child, spawn
from tailrace_engine.messages import Command, EngineInfo, StepOutput
from tailrace_shared.errors import StartupError


class CoreProcess:
    """Creating one starts the process, which begins to load the model."""

    def __init__(
        self, build: CoreFactory, previous: EngineInfo | None = None, spare: Child | None = None
    ) -> None:
        task = partial(run_core, build, previous, logging.root.level)
        self._process, self._socket = spawn(task, spare)
        self._messages = ipc.MessageReader()
        self._inbox: deque[Any] = deque()
        self._outbox: list[Command] = []
        self._writer: asyncio.StreamWriter | None = None

    @property
    def pid(self) -> int:
        return self._process.pid

    async def ready(self) -> EngineInfo:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        first = await self._next()
        if isinstance(first, EngineInfo):
            return first
        if isinstance(first, StartupError):
            raise first
        raise StartupError(
            f"the engine's core ended with status {self.kill()} while loading the model; "
            "if nothing above says why, check that the model fits in memory"
        )

    def send(self, command: Command) -> None:
        """Commands sent in one pass of the event loop reach the core together, before one step."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(command)

    async def receive(self) -> StepOutput | None:
        """Return the next step's output, or None once the core is dead."""
        output: StepOutput | None = await self._next()
        return output

    def kill(self) -> int:
        """End the process if it still runs, and return its exit status."""
        self._process.kill()
        (self._writer or self._socket).close()
        return self._process.wait()

    def _flush(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(ipc.encode(self._outbox))
        self._outbox = []

    async def _next(self) -> Any:
        with contextlib.suppress(ConnectionError):
            while not self._inbox:
                data = await self._reader.read(ipc.READ_BYTES)
                if not data:
                    break
                self._inbox += self._messages.feed(data)
        return self._inbox.popleft() if self._inbox else None
