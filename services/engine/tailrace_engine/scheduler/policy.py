"""The order in which one step serves requests, and who gives way when there is no room."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator

from tailrace_engine.scheduler.queue import WaitingQueue
from tailrace_engine.scheduler.request import Request


class FairPolicy:
    """Tenants take turns, a request each. Priorities order only a tenant's own requests."""

    def __init__(
        self, running: Iterable[Request], idle: list[Request], waiting: WaitingQueue, turn: int
    ) -> None:
        """`idle` requests have a seat that they cannot use, and give way to anyone."""
        self._idle = idle
        self._waiting = waiting
        # Running, and not yet in this step: apart from idle ones, these alone may be preempted.
        self._rest: dict[str, deque[Request]] = {tenant: deque() for tenant in waiting.tenants()}
        for request in running:
            self._rest.setdefault(request.source.tenant, deque()).append(request)
        self._seats = Counter({tenant: len(rest) for tenant, rest in self._rest.items()})
        self._closed: set[str] = set()
        self._turns = deque(sorted(self._rest))
        self._turns.rotate(turn)  # the first may use the whole budget

    def __iter__(self) -> Iterator[Request]:
        for jobs in False, True:
            turns = self._turns.copy()
            while turns:
                tenant = turns.popleft()
                if request := self._take(tenant, jobs=jobs):
                    yield request
                    turns.append(tenant)

    def seated(self, request: Request) -> None:
        self._seats[request.source.tenant] += 1

    def close(self, request: Request) -> None:
        """It found no room, so nothing less urgent may take what it waits for."""
        tenant = request.source.tenant
        if request.source.is_job:
            self._closed.add(tenant)
        else:
            self._closed.update(t for t in self._rest if self._seats[t] >= self._seats[tenant])

    def victim(self, request: Request) -> Request | None:
        """Whom to preempt for `request`. A newcomer must have the better claim."""
        if self._idle:
            return self._idle.pop()
        last = [rest[-1] for rest in self._rest.values() if rest]
        own = request.source
        if not request.seat:
            last = [each for each in last if self._yields(each, request)]
        elif own.is_job:
            last = [each for each in last if each.source.is_job]
        if not last:
            return None
        chosen = max(last, key=lambda each: (each.source.is_job, self._seats[each.source.tenant]))
        self._seats[chosen.source.tenant] -= 1
        return self._rest[chosen.source.tenant].pop()

    def _yields(self, seated: Request, newcomer: Request) -> bool:
        theirs, ours = seated.source, newcomer.source
        if theirs.is_job != ours.is_job:
            return theirs.is_job
        if theirs.tenant == ours.tenant:
            return theirs.priority > ours.priority
        return self._seats[theirs.tenant] > self._seats[ours.tenant] + 1

    def _take(self, tenant: str, *, jobs: bool) -> Request | None:
        rest = self._rest[tenant]
        newcomer = None if tenant in self._closed else self._waiting.peek(tenant)
        is_first = newcomer and (not rest or newcomer.urgency < rest[0].urgency)
        request = newcomer if is_first else rest[0] if rest else None
        if not request or (request.source.is_job and not jobs):
            return None
        return request if is_first else rest.popleft()
