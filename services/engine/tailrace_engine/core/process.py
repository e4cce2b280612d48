"""Starts a child process that ends with its parent: a core, or one of a core's other ranks."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace_engine.core import ipc


class ParentLink:
    """The child's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = ipc.MessageReader()
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        # The main thread may be loading, or in a long step, when the parent is killed.
        threading.Thread(target=self._exit_with_parent, daemon=True).start()

    def receive(self, *, wait: bool) -> list[Any]:
        """Return every message that has arrived. With `wait`, there is at least one."""
        messages: list[Any] = []
        while (wait and not messages) or self._readable.poll(0):
            data = self._socket.recv(ipc.READ_BYTES)
            if not data:
                raise ConnectionResetError
            messages += self._reader.feed(data)
        return messages

    def send(self, message: object) -> None:
        self._socket.sendall(ipc.encode(message))

    def _exit_with_parent(self) -> None:
        hangup = select.poll()
        hangup.register(self._socket, select.POLLHUP)
        hangup.poll()
        os._exit(0)


class Child(NamedTuple):
    process: subprocess.Popen[bytes]
    socket: socket.socket


def spawn(task: Callable[[ParentLink], None], spare: Child | None = None) -> Child:
    """Run `task`, which must pickle, in the spare process or in a new one."""
    child = spare or start_child()
    with contextlib.suppress(ConnectionError):  # a spare one may have died, which the caller sees
        child.socket.sendall(ipc.encode(task))
    return child


def start_spare() -> Child:
    """Start a process that imports torch while the caller is still finding out what it will run."""
    return start_child("torch")


def start_child(*imports: str) -> Child:
    """multiprocessing would run the user's script a second time."""
    ours, theirs = socket.socketpair()
    entry = f"from {__name__} import run_child; run_child()"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", entry, str(theirs.fileno()), *imports],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,  # Ctrl-C must not reach it before it can ignore signals
        )
    return Child(process, ours)


def run_child() -> None:
    # A signal that is sent to every process is meant for the parent, which decides when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    link = ParentLink(int(sys.argv[1]))
    for module in sys.argv[2:]:
        gc.disable()  # imports make many objects and little garbage
        importlib.import_module(module)
        gc.enable()
    try:
        [task] = link.receive(wait=True)
        task(link)
    except ConnectionError:
        os._exit(0)
