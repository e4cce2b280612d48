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
    """Run the service on uvloop. A StartupError in any of its tasks is raised by itself."""
    # Start-up blocks the event loop, so until a service is up only an exception can interrupt it.
    signal.signal(signal.SIGINT, exit_on_signal)
    signal.signal(signal.SIGTERM, exit_on_signal)
    raise_open_file_limit()
    try:
        uvloop.run(service)
    except BaseExceptionGroup as group:
        error = first_startup_error(group)
        if error:
            raise error from None
        raise


def exit_on_signal(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


def raise_open_file_limit() -> None:
    """The usual soft limit allows only 1,024 connections. A system may refuse to raise it."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def hide_torch(settings: ModelSettings) -> None:
    """Keep Transformers from importing torch, which takes seconds, to load a tokenizer.

    Only the core's process needs torch, unless a repository's own tokenizer code is to run.
    """
    if not settings.trust_remote_code:
        sys.modules.setdefault("torch", cast(Any, None))


def first_startup_error(error: BaseException) -> StartupError | None:
    if isinstance(error, StartupError):
        return error
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            found = first_startup_error(member)
            if found:
                return found
    return None


@contextlib.asynccontextmanager
async def running(work: Coroutine[Any, Any, None]) -> AsyncIterator[asyncio.Task[None]]:
    """Run `work` beside the body. If it fails, the body is cancelled and the error is raised.

    Leaving the body cancels `work`, and waits for it to end.
    """
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(work)
        yield task
        if not task.cancelling():  # a second cancel would cut its clean-up short
            task.cancel()


async def until_signalled(drain: Callable[[], Awaitable[None]] | None = None) -> None:
    """Wait for a signal. Return at once on SIGINT, and after `drain` on SIGTERM.

    A second signal cuts `drain` short.
    """
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    received = await signals.get()
    if received == signal.SIGINT or not drain:
        return
    tasks = [asyncio.ensure_future(drain()), asyncio.ensure_future(signals.get())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """Return once the condition holds, or the time is up."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not condition() and loop.time() < deadline:  # noqa: ASYNC110 - only rare events wait here
        await asyncio.sleep(0.01)
