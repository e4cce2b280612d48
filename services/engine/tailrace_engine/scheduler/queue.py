"""The requests that wait to be admitted."""

import heapq

from tailrace_engine.scheduler.request import Request, Urgency


class TenantQueue:
    """A heap with the most urgent request on top. Removal is lazy, so nothing scans the heap."""

    def __init__(self) -> None:
        self._requests: dict[Urgency, Request] = {}
        self._heap: list[Urgency] = []

    def __len__(self) -> int:
        return len(self._requests)

    def push(self, request: Request) -> None:
        self._requests[request.urgency] = request
        heapq.heappush(self._heap, request.urgency)

    def peek(self) -> Request:
        while self._heap[0] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0]]

    def remove(self, request: Request) -> None:
        del self._requests[request.urgency]
        if len(self._heap) > 2 * len(self._requests):
            self._heap = sorted(self._requests)


class WaitingQueue:
    """A queue for each tenant. A request's urgency must not change while it is in here."""

    def __init__(self) -> None:
        self.queues: dict[str, TenantQueue] = {}  # only of the tenants that have a request waiting

    def push(self, request: Request) -> None:
        self.queues.setdefault(request.tenant, TenantQueue()).push(request)

    def remove(self, request: Request) -> None:
        queue = self.queues[request.tenant]
        queue.remove(request)
        if not queue:
            del self.queues[request.tenant]
