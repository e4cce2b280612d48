"""Shares a gateway's queue of open sequences among its tenants, its models and its jobs."""

from collections import defaultdict
from typing import NamedTuple

from tailrace_gateway.frontend.catalog import Catalog, Model
from tailrace_gateway.frontend.limits.semaphore import WeightedSemaphore
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import UnavailableError


class Group(NamedTuple):
    """The calls of one tenant to one model, which share a part of the queue."""

    tenant: str
    model_key: str


class Reservation(NamedTuple):
    group: Group
    num_sequences: int


class Admission:
    """A group with nothing open is always let in. Otherwise a call over a limit could never run."""

    def __init__(self, catalog: Catalog, limits: LimitSettings) -> None:
        self._catalog = catalog
        self._limits = limits
        self._open_sequences = defaultdict[Group, WeightedSemaphore](WeightedSemaphore)

    async def reserve(self, model: Model, caller: Caller, num_sequences: int) -> Reservation:
        """A job waits for room. Any other call gets UnavailableError if there is none."""
        group = Group(caller.tenant, model.key)
        own = self._open_sequences[group]
        if caller.is_job:
            # Jobs may fill half of the queue, in equal parts for each model.
            limit = self._limits.max_num_queued_reqs // (2 * len(self._catalog.models))
            await own.acquire(num_sequences, limit=limit)
        else:
            if own.held:
                self._check_queue(own.held, num_sequences)
            if own.held and caller.shares_gateway:
                self._check_tenant(model, own.held + num_sequences)
            own.acquire_now(num_sequences)
        return Reservation(group, num_sequences)

    def release(self, reservation: Reservation) -> None:
        self._open_sequences[reservation.group].release(reservation.num_sequences)

    def _check_queue(self, num_open: int, num_new: int) -> None:
        limit = self._limits.max_num_queued_reqs
        busy_groups = [each.held for each in self._open_sequences.values() if each.held]
        if sum(busy_groups) + num_new <= limit:
            return
        # A queue that others have filled still has room for a group with under half of its share.
        if num_open + num_new > limit // (2 * len(busy_groups)):
            raise UnavailableError(f"the queue is full: {limit} sequences (--max-num-queued-reqs)")

    def _check_tenant(self, model: Model, num_sequences: int) -> None:
        limit = self._limits.max_tenant_requests * len(self._catalog.engines(model))
        if num_sequences > limit:
            raise UnavailableError(
                f"this key's queue is full: {limit} sequences (--max-tenant-requests)"
            )
