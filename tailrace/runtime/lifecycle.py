"""Runs a service until a signal or a failure ends it."""

import asyncio
import contextlib
import resource
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, cast

import uvloop

from tailrace_shared.errors import StartupError
from tailrace_shared.settings import ModelSettings


def run(service: Coroutine[Any, Any, None]) -> None:
    # Start-up blocks the loop, so until a service is up only an exception can interrupt it.
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    with contextlib.suppress(ValueError, OSError):  # the usual soft limit is 1,024 connections
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    try:
        uvloop.run(service)
    except BaseExceptionGroup as group:
        if error := first_startup_error(group):
            raise error from None
        raise


def hide_torch(source: ModelSettings) -> None:
    """Only a core needs it. Transformers would load it here too, which takes seconds."""
    if not source.trust_remote_code:
        sys.modules.setdefault("torch", cast(Any, None))


def interrupt(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def first_startup_error(error: BaseException) -> StartupError | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(first_startup_error, error.exceptions)), None)
    return error if isinstance(error, StartupError) else None


@contextlib.asynccontextmanager
async def running(work: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
    """Runs `work` beside the body, and ends the body if it fails. Exit cancels and awaits it."""
    async with asyncio.TaskGroup() as tasks:
        yield (task := tasks.create_task(work))
        if not task.cancelling():
            task.cancel()


async def until_signalled(drain: Callable[[], Awaitable[None]] | None = None) -> None:
    """Return at once on Ctrl-C, and after `drain` on SIGTERM. A second signal cuts that short."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    if await signals.get() == signal.SIGINT or not drain:
        return
    tasks = [asyncio.ensure_future(drain()), asyncio.ensure_future(signals.get())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
