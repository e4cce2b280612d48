"""The memory that open HTTP and gRPC calls share: their bodies, prompts and unsent answers."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from tailrace_gateway.frontend.limits.sizes import DELTA_BYTES, delta_size, open_call_size
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.frontend.stream import Stream
from tailrace_shared.errors import RequestError, TooLargeError, UnavailableError

# A stream with fewer unsent bytes than this is never ended for lack of memory.
UNSENT_ALLOWANCE = 64 << 10
BYTES_PER_WRITE = 1 << 20


class MemoryBudget:
    """No holder may have more than stays free, so large calls are refused before small ones.

    Where there are several tenants, each tenant is one holder. Otherwise each call is.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.free = limit
        self.held_by_tenant = Counter[str]()

    def claim(self, caller: Caller) -> "Claim":
        return Claim(self, caller)

    def refusal(self, size: int) -> RequestError:
        """The error for a call that needs `size` bytes and cannot have them."""
        if size > self.limit // 2:
            return TooLargeError(
                f"the call needs about {size} bytes of memory, and one call may have "
                f"{self.limit // 2} (half of --max-buffered-bytes): send or ask for less at once"
            )
        return UnavailableError(
            f"other calls hold the memory that this one needs, about {size} bytes "
            "(--max-buffered-bytes)"
        )


class Claim:
    """One call's part of the budget. Its transport must `release` it once the answer is sent."""

    def __init__(self, budget: MemoryBudget, caller: Caller) -> None:
        self.caller = caller
        self.request_size = 0  # what the transport keeps of the request while the call is open
        self._budget = budget
        self._size = 0
        self._unsent_size = 0  # the part of the size that is deltas
        self._is_released = False

    def resize(self, size: int) -> None:
        """Hold `size` bytes in all, or raise RequestError."""
        budget = self._budget
        growth = size - self._size
        held = self._size
        if self.caller.shares_gateway:
            held = budget.held_by_tenant[self.caller.tenant]
        if growth > 0 and held + growth > budget.free - growth:
            raise budget.refusal(size)
        self._add(growth)

    def shrink(self, size: int) -> None:
        """Hold at most `size` bytes."""
        self.resize(min(size, self._size))

    def release(self) -> None:
        self._add(-self._size)
        self._is_released = True

    def follow(self, stream: Stream) -> None:
        """From now on, count the stream's call and its deltas in place of the parsed request.

        If there is no room, the stream is ended and RequestError is raised.
        """
        try:
            self.resize(self.request_size + open_call_size(stream.call))
        except RequestError as error:
            stream.refuse(error)
            raise

        def count_delta(delta: Delta) -> None:
            if not stream.has_reader:
                return
            size = delta_size(delta)
            if stream.id:
                size += DELTA_BYTES  # A resumable stream's deltas are never merged.
            self._unsent_size += size
            self._add(size)
            if self._unsent_size > UNSENT_ALLOWANCE and self._unsent_size > self._budget.free:
                # The stream is in the middle of receiving this delta, so leave it a moment later.
                refusal = self._budget.refusal(self._size)
                asyncio.get_running_loop().call_soon(stream.leave, refusal)

        stream.listeners.append(count_delta)

    async def read(self, stream: Stream) -> AsyncIterator[list[Delta]]:
        """Yield the stream's deltas, one write at a time.

        Deltas count as sent, and free their memory, when the reader comes back for later ones.
        """
        async for deltas in stream:
            size = self._unsent_size
            if len(deltas) == 1:
                yield deltas
            else:
                for portion in split_into_writes(deltas):
                    yield portion
            self._unsent_size -= size
            self._add(-size)

    def _add(self, size: int) -> None:
        if not self._is_released:
            self._size += size
            self._budget.free -= size
            self._budget.held_by_tenant[self.caller.tenant] += size


def split_into_writes(deltas: list[Delta]) -> Iterator[list[Delta]]:
    """Split a backlog of deltas, so that it is never encoded all at once."""
    portion: list[Delta] = []
    size = 0
    for delta in deltas:
        portion.append(delta)
        size += delta_size(delta)
        if size > BYTES_PER_WRITE or delta.prompt_scores:
            yield portion
            portion = []
            size = 0
    if portion:
        yield portion
