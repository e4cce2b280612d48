"""A semaphore whose holders each take a different amount."""

import asyncio


class WeightedSemaphore:
    """Waiters get in first come, first served, so a small one never overtakes a large one."""

    def __init__(self) -> None:
        self.held = 0
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    async def acquire(self, amount: int, *, limit: int) -> None:
        """Wait until `amount` more stays within `limit`. More than the limit gets in alone."""
        async with self._queue:
            while self.held and self.held + amount > limit:
                self._released.clear()
                await self._released.wait()
            self.held += amount

    def acquire_now(self, amount: int) -> None:
        """Take `amount` without waiting, whatever is held."""
        self.held += amount

    def release(self, amount: int) -> None:
        self.held -= amount
        self._released.set()
