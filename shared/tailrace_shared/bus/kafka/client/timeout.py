"""A timeout that counts only the time in which this process could have heard from Kafka."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

TICK_SECONDS = 0.1


@contextlib.asynccontextmanager
async def loop_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but a stall of the event loop counts as one tick, however long.

    A burst of requests can block the loop for seconds, which must not look like an outage.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(seconds_left: float) -> None:
        nonlocal timer
        if seconds_left > 0:
            timer = loop.call_later(TICK_SECONDS, tick, seconds_left - TICK_SECONDS)
        else:
            timeout.reschedule(0)

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(TICK_SECONDS, tick, seconds - TICK_SECONDS)
        try:
            yield
        finally:
            timer.cancel()
