"""Reads a resumable call's events back from the bus."""

import asyncio
import contextlib
from collections.abc import Callable
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.stream import MAX_UNREAD, Stream
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import RequestError
from tailrace_shared.events import expired


class ReplayedStream(Stream):
    """A resumable call, from its first event, and only as fast as its reader takes the deltas."""

    def __init__(self, bus: GatewayBus, call: Call, on_end: Callable[[Stream], None]) -> None:
        super().__init__(bus, call, on_end)
        self._caught_up = asyncio.Event()
        self._replaying = asyncio.create_task(self._replay())

    def leave(self, error: RequestError | None = None) -> None:
        super().leave(error)
        self._end()

    def refuse(self, error: RequestError) -> None:
        """The client already has the stream's id and may try again, so the call runs on."""
        self.leave(error)

    def _fail(self, error: RequestError) -> None:
        self.close(error)

    def _detach(self) -> None:
        if not self._replaying.cancelling():
            self._replaying.cancel()

    async def _take_unread(self) -> list[Delta]:
        deltas = await super()._take_unread()
        self._caught_up.set()
        return deltas

    async def _replay(self) -> None:
        error = RequestError(
            "the stream could not be read", status=HTTPStatus.INTERNAL_SERVER_ERROR
        )
        try:
            async with contextlib.aclosing(self._bus.replay(self.call.requests[0])) as batches:
                async for events in batches:
                    for event in events:
                        self.receive(event)
                        if len(self._unread) >= MAX_UNREAD:
                            self._caught_up.clear()
                            await self._caught_up.wait()
            error = expired()  # A replay ends by itself only after the call's deadline.
        except RequestError as cause:
            error = cause
        finally:
            self.leave(error)
