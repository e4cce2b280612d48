"""The requests that have no seat."""

import heapq

from tailrace_engine.scheduler.request import Request


class Line:
    """Most urgent first. Removal is lazy, so no operation scans the line."""

    def __init__(self) -> None:
        self.requests: dict[tuple[int, int], Request] = {}
        self._heap: list[tuple[int, int]] = []

    def push(self, request: Request) -> None:
        self.requests[request.urgency] = request
        heapq.heappush(self._heap, request.urgency)

    def peek(self) -> Request:
        while self._heap[0] not in self.requests:
            heapq.heappop(self._heap)
        return self.requests[self._heap[0]]

    def remove(self, request: Request) -> None:
        del self.requests[request.urgency]
        if len(self._heap) > 2 * len(self.requests):
            self._heap = sorted(self.requests)


class WaitingQueue:
    """A line for each tenant."""

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}

    def __len__(self) -> int:
        return sum(len(line.requests) for line in self._lines.values())

    def push(self, request: Request) -> None:
        self._lines.setdefault(request.source.tenant, Line()).push(request)

    def tenants(self) -> list[str]:
        return list(self._lines)

    def peek(self, tenant: str) -> Request | None:
        return line.peek() if (line := self._lines.get(tenant)) else None

    def remove(self, request: Request) -> None:
        line = self._lines[request.source.tenant]
        line.remove(request)
        if not line.requests:
            del self._lines[request.source.tenant]
