"""Moves requests away from an engine that has fallen silent, before its consumer group notices.

A *rescue* is a handover that the gateway makes: it stores a copy of the request in another engine's
partition. That engine fences the request under a higher epoch, and goes on from the stored tokens.
So a rescue is safe even if the silent engine is alive. Readers then drop the rest of its work.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_shared.bus.kafka.routing import HEARTBEATS_UNTIL_SUSPECT, KnownEngine, Router
from tailrace_shared.events import EPOCHS_PER_HANDOVER, Fold, next_copy
from tailrace_shared.fleet import CONTINUATION
from tailrace_shared.v1.events_pb2 import Event, Request

# An engine's last event may be up to one heartbeat later than its last heartbeat.
HEARTBEATS_WITHOUT_EVENTS = HEARTBEATS_UNTIL_SUSPECT - 1


@dataclass(slots=True, eq=False)
class Whereabouts:
    """Where a request is, as far as its gateway can tell."""

    request: Request
    model_key: str
    partition: int | None = None  # of the last copy that the gateway stored; None while it sends
    handovers: int = 0  # of that copy
    holder: int = 0  # the engine that has taken the request over since then, or 0 if none has
    is_released: bool = False  # whether its last engine has let go of it
    fingerprint: str = ""
    heard_at: float = -math.inf  # `Router.heartbeats` at its latest event
    fold: Fold = field(default_factory=Fold)

    @classmethod
    def of(cls, model_key: str, request: Request) -> "Whereabouts":
        return cls(request, model_key, fold=Fold(count=len(request.generated)))

    def observe(self, event: Event, now: int) -> bool:
        """Return whether the event ends a rescued request, whose other copies may still run."""
        opens_epoch = event.epoch > self.fold.epoch
        if opens_epoch and event.epoch // EPOCHS_PER_HANDOVER >= self.handovers:
            self.holder = event.fence.holder
            self.is_released = False
        if not self.fold.accept(event):
            return False
        self.heard_at = now
        self.is_released = event.HasField("fence") and event.fence.release
        self.fingerprint = self.fingerprint or event.fingerprint
        return self.fold.ended and self.handovers > 0

    @property
    def num_moves(self) -> int:
        return max(self.handovers, self.fold.epoch // EPOCHS_PER_HANDOVER)

    def is_at(self, engine: KnownEngine) -> bool:
        if self.holder:
            return self.holder == engine.status.holder
        return self.partition in engine.partitions_for(self.request)

    def make_copy(self) -> Request:
        fingerprint = self.fingerprint or self.request.fingerprint
        return next_copy(self.request, handovers=self.num_moves, fingerprint=fingerprint)

    def on_copy_stored(self, copy: Request, partition: int) -> None:
        self.partition = partition
        self.handovers = copy.handovers
        if self.fold.epoch // EPOCHS_PER_HANDOVER < copy.handovers:  # its fence is still to come
            self.holder = 0
            self.is_released = False


class Rescue(NamedTuple):
    whereabouts: Whereabouts
    copy: Request
    partition: int


def plan_rescues(router: Router, requests: Iterable[Whereabouts]) -> list[Rescue]:
    """Choose a healthy engine for each request that is stranded."""
    if not any(router.is_silent(each) or not reads_copies(each) for each in router.live()):
        return []
    rescues = []
    for each in requests:
        if not is_stranded(router, each):
            continue
        copy = each.make_copy()
        if router.has_healthy_engine_for(each.model_key, copy):
            partition = router.choose_partition(each.model_key, [copy])
            assert partition is not None
            rescues.append(Rescue(each, copy, partition))
    return rescues


def is_stranded(router: Router, request: Whereabouts) -> bool:
    if request.fold.ended or request.partition is None:
        return False
    if request.heard_at > router.heartbeats - HEARTBEATS_WITHOUT_EVENTS:
        return False
    # After a rebalance, a silent engine's last status lists partitions that others now have.
    engines = [engine for engine in router.live(request.model_key) if request.is_at(engine)]
    is_silent = bool(engines) and all(map(router.is_silent, engines))
    if router.all_read_copies(request.model_key):
        return is_silent
    # Beside release 920afdb no request is copied, unless an earlier copy may have reached it.
    is_adrift = is_silent or request.is_released or not any(map(reads_copies, engines))
    return request.num_moves > 0 and is_adrift


def reads_copies(engine: KnownEngine) -> bool:
    return CONTINUATION in engine.status.card.features
