"""The memory that open HTTP and gRPC calls share: their bodies, prompts and unsent answers."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.limits.sizes import DELTA_BYTES, delta_size, open_call_size
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.stream import ReplayedStream, Stream
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.v1.events_pb2 import Tokens

# A stream with less than this unsent is never ended for want of memory.
UNSENT_ALLOWANCE = 64 << 10
PORTION_BYTES = 1 << 20


class MemoryBudget:
    """No caller may hold more than stays free, so large calls are refused before small ones.

    A caller is a tenant where there are several, and otherwise one call.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.free = limit
        self.held = Counter[str]()  # by tenant

    def claim(self, caller: Caller) -> "Claim":
        return Claim(self, caller)

    def refusal(self, size: int) -> RequestError:
        """The error for a call that needs `size` bytes and cannot have them."""
        if size > self.limit // 2:
            return RequestError(
                f"the call needs about {size} bytes of memory, and one call may have "
                f"{self.limit // 2} (half of --max-buffered-bytes): send or ask for less at once",
                status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        return UnavailableError(
            f"other calls hold the memory that this one needs, about {size} bytes "
            "(--max-buffered-bytes)"
        )


class Claim:
    """One call's part of the budget. Its door must `release` it once the answer is sent."""

    def __init__(self, budget: MemoryBudget, caller: Caller) -> None:
        self.caller = caller
        self.request_size = 0  # what the door keeps of the request for as long as the call is open
        self._budget = budget
        self._size = 0
        self._unsent = 0  # the part of the size that is deltas
        self._scores = Tokens().scores  # of the unsent deltas
        self._released = False

    def resize(self, size: int) -> None:
        """Hold `size` bytes in all, or raise RequestError."""
        budget = self._budget
        more = size - self._size
        own = budget.held[self.caller.tenant] if self.caller.is_capped else self._size
        if more > 0 and own + more > budget.free - more:
            raise budget.refusal(size)
        self._add(more)

    def shrink(self, size: int) -> None:
        self.resize(min(size, self._size))

    def release(self) -> None:
        self._add(-self._size)
        self._released = True

    def follow(self, stream: Stream) -> None:
        """From now on, hold the stream's call and its deltas in place of the parsed request.

        If there is no room, the stream is ended and RequestError is raised.
        """
        try:
            self.resize(self.request_size + open_call_size(stream.call))
        except RequestError as error:
            if isinstance(stream, ReplayedStream):
                stream.leave(error)  # closing it would cancel the call that it replays
            else:
                stream.close(error)
            raise
        observe = stream.on_delta

        def on_delta(delta: Delta) -> None:
            if observe:
                observe(delta)
            if stream.has_reader:
                self._hold(stream, delta)

        stream.on_delta = on_delta

    async def read(self, stream: Stream) -> AsyncIterator[list[Delta]]:
        """The stream's deltas, a write's worth at a time. They count as sent at the next turn."""
        async for deltas in stream:
            taken = self._unsent
            if self._scores:
                self._scores = Tokens().scores
            for portion in portions(deltas):
                yield portion
            self._unsent -= taken
            self._add(-taken)

    def _hold(self, stream: Stream, delta: Delta) -> None:
        if delta.scores:
            # A score keeps its whole event in memory, many times its size. A copy does not.
            self._scores.extend(delta.scores)
            delta.scores = self._scores[-len(delta.scores) :]
        size = delta_size(delta)
        if stream.id:
            size += DELTA_BYTES  # a resumable stream's deltas are never merged
        self._unsent += size
        self._add(size)
        if self._unsent > max(UNSENT_ALLOWANCE, self._budget.free):
            # Not at once: the stream is in the middle of taking this delta.
            asyncio.get_running_loop().call_soon(stream.leave, self._budget.refusal(self._size))

    def _add(self, size: int) -> None:
        if not self._released:
            self._size += size
            self._budget.free -= size
            self._budget.held[self.caller.tenant] += size


def portions(deltas: list[Delta]) -> Iterator[list[Delta]]:
    """Cuts a backlog, so that it is never encoded all at once."""
    portion: list[Delta] = []
    size = 0
    for delta in deltas:
        portion.append(delta)
        size += delta_size(delta)
        if size > PORTION_BYTES or delta.prompt_scores:
            yield portion
            portion = []
            size = 0
    if portion:
        yield portion
