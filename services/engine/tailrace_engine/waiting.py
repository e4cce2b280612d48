"""The requests that have no seat."""

import heapq

from tailrace_engine.request import Request


class WaitingQueue:
    """Most urgent first. Removal is lazy, so no operation scans the queue."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int]] = []
        self._requests: dict[tuple[int, int], Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def push(self, request: Request) -> None:
        self._requests[request.urgency] = request
        heapq.heappush(self._heap, request.urgency)

    def peek(self) -> Request | None:
        while self._heap and self._heap[0] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0]] if self._heap else None

    def remove(self, request: Request) -> None:
        del self._requests[request.urgency]
        if len(self._heap) > 2 * len(self._requests):
            self._heap = sorted(self._requests)
