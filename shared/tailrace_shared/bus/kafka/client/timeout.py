"""A timeout that blames Kafka only for time in which this process could have heard from it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

TICK_SECONDS = 0.1


@contextlib.asynccontextmanager
async def loop_timeout(seconds: float) -> AsyncIterator[None]:
    """A burst of requests can hold the event loop for seconds. That counts as one tick."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: float) -> None:
        nonlocal timer
        if left > 0:
            timer = loop.call_later(TICK_SECONDS, tick, left - TICK_SECONDS)
        else:
            timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(TICK_SECONDS, tick, seconds - TICK_SECONDS)
        try:
            yield
        finally:
            timer.cancel()
