"""The process of a core or a rank. Its argument is the descriptor of its parent's socket."""

import gc
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from tailrace_engine.core import ipc
from tailrace_engine.messages import EngineInfo, Loop
from tailrace_shared.errors import StartupError

# Runs in the core's process, so it must pickle. It is given the capacity of the core it replaces.
CoreFactory = Callable[[EngineInfo | None], tuple[Loop, EngineInfo]]


class WorkerLink:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._decoder = ipc.Decoder()
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        threading.Thread(target=self._die_with_worker, daemon=True).start()

    def receive(self, *, wait: bool) -> list[Any]:
        messages: list[Any] = []
        while (wait and not messages) or self._readable.poll(0):
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError
            messages += self._decoder.feed(data)
        return messages

    def send(self, message: object) -> None:
        self._socket.sendall(ipc.encode(message))

    def _die_with_worker(self) -> None:
        # A thread, because the main one may be loading or in a long step when the worker is killed.
        hangup = select.poll()
        hangup.register(self._socket, select.POLLHUP)
        hangup.poll()
        os._exit(0)


def serve(build: CoreFactory, previous: EngineInfo | None, link: WorkerLink) -> None:
    gc.disable()  # imports make many objects and little garbage
    try:
        core, capacity = build(previous)
    except StartupError as error:
        link.send(error)
        return
    gc.freeze()  # a full collection would walk torch's and Transformers' objects mid-stream
    gc.enable()
    link.send(capacity)
    while True:
        batches = link.receive(wait=not core.busy)
        link.send(core.step(command for batch in batches for command in batch))


def main() -> None:
    # Signals sent to the whole group are for the worker, which decides when the core ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        [task] = (link := WorkerLink(int(sys.argv[1]))).receive(wait=True)
        task(link)
    except ConnectionError:
        os._exit(0)
