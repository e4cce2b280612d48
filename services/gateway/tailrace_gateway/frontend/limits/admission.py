"""Shares a gateway's room for open sequences among its tenants, its models and its jobs."""

import asyncio
from collections import Counter, defaultdict
from typing import NamedTuple

from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.catalog import Catalog, Model
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import UnavailableError


class Group(NamedTuple):
    tenant: str
    model_key: str


class Reservation(NamedTuple):
    group: Group
    sequences: int


class Admission:
    """A call larger than a limit gets in when its group has nothing open, or it never would."""

    def __init__(self, catalog: Catalog, limits: LimitSettings) -> None:
        self._catalog = catalog
        self._limits = limits
        self._open = Counter[Group]()
        self._job_lines = defaultdict[Group, asyncio.Lock](asyncio.Lock)
        self._released = asyncio.Event()

    async def reserve(self, model: Model, caller: Caller, sequences: int) -> Reservation:
        """A job waits for room. Any other call gets UnavailableError if there is none."""
        group = Group(caller.tenant, model.key)
        if caller.is_job:
            await self._wait_for_room(group, sequences)
        else:
            self._check_queue(group, sequences)
            if caller.is_capped:
                self._check_tenant(model, caller.tenant, sequences)
        self._open[group] += sequences
        return Reservation(group, sequences)

    def release(self, reservation: Reservation) -> None:
        self._open[reservation.group] -= reservation.sequences
        if not self._open[reservation.group]:
            del self._open[reservation.group]
        self._released.set()

    async def _wait_for_room(self, group: Group, sequences: int) -> None:
        """Jobs may fill half of the queue, in equal parts for each model."""
        most = self._limits.max_num_queued_reqs // (2 * len(self._catalog.models))
        async with self._job_lines[group]:
            while self._open[group] and self._open[group] + sequences > most:
                self._released.clear()
                await self._released.wait()

    def _check_queue(self, group: Group, sequences: int) -> None:
        most = self._limits.max_num_queued_reqs
        own = self._open[group]
        if not own or self._open.total() + sequences <= most:
            return
        # A queue that others have filled still has room for a group that is well below its share.
        if own + sequences > most // (2 * len(self._open)):
            raise UnavailableError(f"the queue is full: {most} sequences (--max-num-queued-reqs)")

    def _check_tenant(self, model: Model, tenant: str, sequences: int) -> None:
        own = self._open[Group(tenant, model.key)]
        most = self._limits.max_tenant_requests * len(self._catalog.engines(model))
        if own and own + sequences > most:
            raise UnavailableError(
                f"this key's queue is full: {most} sequences (--max-tenant-requests)"
            )
