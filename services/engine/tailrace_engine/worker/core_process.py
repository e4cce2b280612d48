"""The worker's handle on its core's process."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from tailrace_engine.core import ipc
from tailrace_engine.core.main import CoreFactory, WorkerLink, serve
from tailrace_engine.messages import Command, EngineInfo, StepOutput
from tailrace_shared.errors import StartupError


def spawn(task: Callable[[WorkerLink], None]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `task` in a process that ends with this one. multiprocessing would rerun the script."""
    ours, theirs = socket.socketpair()
    entry = "from tailrace_engine.core.main import main; main()"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", entry, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,  # Ctrl-C must not reach it before it can ignore signals
        )
    ours.sendall(ipc.encode(task))
    return process, ours


class CoreProcess:
    """Starts loading at once."""

    def __init__(self, build: CoreFactory, previous: EngineInfo | None = None) -> None:
        self._process, self._socket = spawn(partial(serve, build, previous))
        self._decoder = ipc.Decoder()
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
        raise first or StartupError(
            f"the engine's core ended with status {self.kill()} while loading the model; "
            "if nothing above says why, check that the model fits in memory"
        )

    def send(self, command: Command) -> None:
        """Commands sent in one pass of the event loop reach the core together, before one step."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(command)

    async def receive(self) -> StepOutput | None:
        """The next report, or None once the core is dead."""
        report: StepOutput | None = await self._next()
        return report

    def kill(self) -> int:
        self._process.kill()
        (self._writer or self._socket).close()
        return self._process.wait()

    def _flush(self) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(ipc.encode(self._outbox))
        self._outbox = []

    async def _next(self) -> Any:
        with contextlib.suppress(ConnectionError):
            while not self._inbox and (data := await self._reader.read(1 << 16)):
                self._inbox += self._decoder.feed(data)
        return self._inbox.popleft() if self._inbox else None
