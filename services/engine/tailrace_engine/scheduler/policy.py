"""The order in which one step serves requests, and which of them is preempted for lack of room."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain

from tailrace_engine.scheduler.queue import WaitingQueue
from tailrace_engine.scheduler.request import Request


class FairPolicy:
    """Yields the running and waiting requests that one step should try to serve, in order.

    Interactive requests come before jobs. Within each kind, tenants take turns with one request
    each, and priorities order only a tenant's own requests. A request that has been yielded is
    never preempted for a later one, so a step's plan only grows.
    """

    def __init__(
        self,
        running: Iterable[Request],
        long_paused: list[Request],
        waiting: WaitingQueue,
        step_number: int,
    ) -> None:
        """`running` is most urgent first. `long_paused` requests are preempted for anyone."""
        self._long_paused = long_paused
        self._waiting = waiting
        # By tenant: the running requests that have not been yielded yet.
        self._unserved = defaultdict(deque, {name: deque[Request]() for name in waiting.queues})
        for request in running:
            self._unserved[request.tenant].append(request)
        self._num_running = Counter({name: len(own) for name, own in self._unserved.items()})
        self._blocked_tenants: set[str] = set()
        # The first tenant may use up the step's budget, so each step starts with another.
        self._tenants = deque(sorted(self._unserved))
        self._tenants.rotate(step_number)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._round_robin(include_jobs=False), self._round_robin(include_jobs=True))

    def on_admitted(self, request: Request) -> None:
        self._num_running[request.tenant] += 1

    def on_no_room(self, request: Request) -> None:
        """Admit nothing with a weaker claim in this step, or small requests would starve it."""
        if request.is_job:
            self._blocked_tenants.add(request.tenant)
            return
        for tenant in self._unserved:
            if self._num_running[tenant] >= self._num_running[request.tenant]:
                self._blocked_tenants.add(tenant)

    def pick_preemption_victim(self, request: Request) -> Request | None:
        """Return a request to preempt for this one, which the caller must then do."""
        if self._long_paused:
            return self._long_paused.pop()
        least_urgent = [own[-1] for own in self._unserved.values() if own]
        candidates = [each for each in least_urgent if self._may_preempt(request, each)]
        if not candidates:
            return None
        victim = max(candidates, key=lambda each: (each.is_job, self._num_running[each.tenant]))
        self._num_running[victim.tenant] -= 1
        return self._unserved[victim.tenant].pop()

    def _may_preempt(self, request: Request, victim: Request) -> bool:
        if request.is_job != victim.is_job:
            return victim.is_job
        if request.allocation:
            return True  # it cannot go on otherwise
        if request.tenant == victim.tenant:
            return request.urgency.priority < victim.urgency.priority
        # With a lead of only one, the two tenants would preempt each other in turn.
        return self._num_running[victim.tenant] > self._num_running[request.tenant] + 1

    def _round_robin(self, *, include_jobs: bool) -> Iterator[Request]:
        tenants = self._tenants.copy()
        while tenants:
            tenant = tenants[0]
            unserved = self._unserved[tenant]
            if len(tenants) == 1 and tenant not in self._waiting.queues:
                # A shortcut: nothing can come between these, because a victim is always the last.
                while unserved and (include_jobs or not unserved[0].urgency.is_job):
                    yield unserved.popleft()
            request = unserved[0] if unserved else None
            if tenant in self._waiting.queues and tenant not in self._blocked_tenants:
                waiting = self._waiting.queues[tenant].peek()
                if request is None or waiting.urgency < request.urgency:
                    request = waiting
            if request is None or (request.urgency.is_job and not include_jobs):
                tenants.popleft()
                continue
            if request.allocation:
                unserved.popleft()
            tenants.rotate(-1)
            yield request
