"""The failover protocol: from a work queue's records to the worker, and from it to the log."""

import asyncio
import secrets
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from typing import Protocol

from tailrace_shared.bus.interface import Worker
from tailrace_shared.bus.kafka.engine.outbox import Log, Outbox, Stored
from tailrace_shared.bus.kafka.engine.recovery import Search, search
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.queue.work_queue import WorkItem
from tailrace_shared.bus.kafka.records import (
    MalformedError,
    OversizeError,
    Partition,
    RefusedError,
    parse,
)
from tailrace_shared.errors import RequestError, TooLargeError, UnavailableError
from tailrace_shared.events import (
    CONTINUATION_VERSION,
    ID_BYTES,
    History,
    HistoryFold,
    cancelled_event,
    error_event,
)
from tailrace_shared.fleet import fingerprint_for, shortfall
from tailrace_shared.v1.events_pb2 import Event, Fence, Request

EPOCHS_IN_A_HANDOVER = 2**32  # more than a group has generations


class Peers(Protocol):
    async def hand_over(self, topic: str, request: Request, is_wanted: Callable[[], bool]) -> bool:
        """Store the request where an engine that can serve it reads. False if none came in time."""


@dataclass(slots=True, eq=False)
class Claim:
    """This engine's hold on a request."""

    item: WorkItem
    request: Request
    reply: Partition
    epoch: int
    # Until the item is confirmed: a zombie's commit fails, so it sends nothing.
    held: list[tuple[Event, Stored | None]] | None = field(default_factory=list)
    fingerprint: str = ""  # until its first output has carried it


class Relay:
    def __init__(
        self,
        worker: Worker,
        log: Log,
        peers: Peers,
        names: TopicNames,
        cancelled: Container[bytes],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._worker = worker
        self._log = log
        self._peers = peers
        self._names = names
        self._cancelled = cancelled
        self._tasks = tasks
        self._holder = secrets.randbits(64)
        self._outbox = Outbox(log, tasks, self._on_refusal)
        self._claims: dict[bytes, Claim] = {}
        self._claim_of: dict[WorkItem, Claim] = {}
        self._fenced: dict[Claim, Search] = {}
        self._searching = False
        self._leaving = False

    @property
    def settled(self) -> bool:
        """Whether every event so far is stored."""
        return self._outbox.empty and not any(claim.held for claim in self._claims.values())

    def begin(self, item: WorkItem) -> None:
        try:
            request = self._parse(item)
        except MalformedError as error:
            self._tasks.create_task(self._bury(item, str(error)))
            return
        reply = Partition(request.reply.topic, request.reply.partition)
        epoch = request.handovers * EPOCHS_IN_A_HANDOVER + item.generation
        claim = Claim(item, request, reply, epoch)
        # A handover leaves two copies of a request for a moment, and for longer after a crash.
        other = self._claims.get(request.id)
        if other and other.epoch >= epoch:
            self._tasks.create_task(self._discard(item))
            return
        if other:
            self.abandon(other.item)
            self._tasks.create_task(self._discard(other.item))
        self._claims[request.id] = self._claim_of[item] = claim
        if item.inherited or request.handovers or other:
            self._fence(claim)
        else:
            self._start(claim, History.of(request))  # the prefill overlaps the commit

    def confirm(self, item: WorkItem) -> None:
        if claim := self._claim_of.get(item):
            held, claim.held = claim.held or [], None
            for event, then in held:
                self._outbox.put(claim.reply, event, then)

    def abandon(self, item: WorkItem) -> None:
        if claim := self._claim_of.get(item):
            self._release(claim)
            self._forget(claim)

    def orphan(self, item: WorkItem) -> None:
        """It runs on if it is confirmed. Its gateway, if it is alive, will send it again."""
        claim = self._claim_of.get(item)
        if claim and claim.held is not None:
            self.abandon(item)

    def release_all(self) -> None:
        """Stop work, and tell the next owners that no request killed this engine."""
        self._leaving = True
        for claim in self._claims.values():
            self._release(claim)

    def emit(self, events: Sequence[Event], then: Stored | None = None) -> None:
        for event in events:
            if claim := self._claims.get(event.request_id):
                if claim.fingerprint and not event.HasField("fence"):
                    event.fingerprint = claim.fingerprint
                    claim.fingerprint = ""
                self._send(claim, event, partial(self._close, claim) if event.finish else then)

    def _parse(self, item: WorkItem) -> Request:
        request = parse(Request, item.record.value)
        if len(request.id) != ID_BYTES:
            raise MalformedError(f"the request's id has {len(request.id)} bytes, not {ID_BYTES}")
        if self._names.kind(request.reply.topic) != "replies":
            raise MalformedError(
                f"the reply topic must be a legal name under {self._names.prefix}.replies, "
                f"not {request.reply.topic[:300]!r}"
            )
        return request

    def _start(self, claim: Claim, history: History) -> None:
        request = claim.request
        if request.id in self._cancelled:
            self.emit([cancelled_event(request.id)])
        elif self._leaving:
            return
        elif lack := shortfall(request, self._worker.card, history.fingerprint):

            def hand_over(offset: int) -> None:
                self._tasks.create_task(self._hand_over(claim, history.fingerprint, lack))

            # Without this fence, the next owner would count a death.
            self._send(claim, history.fence(request.id, release=True), hand_over)
        else:
            claim.fingerprint = fingerprint_for(request, self._worker.card)
            self._worker.start(request, history)

    async def _hand_over(self, claim: Claim, fingerprint: str, lack: str) -> None:
        copy = Request()
        copy.CopyFrom(claim.request)
        copy.version = CONTINUATION_VERSION
        copy.handovers += 1
        copy.fingerprint = fingerprint

        def is_wanted() -> bool:
            return self._is_ours(claim) and copy.id not in self._cancelled

        if await self._peers.hand_over(claim.item.record.topic, copy, is_wanted):
            self._close(claim)
        elif is_wanted():
            error = UnavailableError(f"no engine that is up has {lack}")
            self.emit([error_event(copy.id, error)])
        elif self._is_ours(claim):
            self.emit([cancelled_event(copy.id)])

    def _send(self, claim: Claim, event: Event, then: Stored | None = None) -> None:
        event.epoch = claim.epoch
        if claim.held is None:
            self._outbox.put(claim.reply, event, then)
        else:
            claim.held.append((event, then))

    def _fence(self, claim: Claim) -> None:
        """Whatever an earlier owner writes after this is dropped, so what came before is final."""
        fence = Fence(takeover=True, holder=self._holder)
        event = Event(request_id=claim.request.id, fence=fence)
        self._send(claim, event, partial(self._fenced_at, claim))

    def _fenced_at(self, claim: Claim, offset: int) -> None:
        span = range(min(claim.request.reply.offset, offset), offset + 1)
        self._fenced[claim] = Search(claim.request.reply, span, HistoryFold.of(claim.request))
        if not self._searching:
            self._searching = True
            self._tasks.create_task(self._recover())

    async def _recover(self) -> None:
        while searches := {c: each for c, each in self._fenced.items() if self._is_ours(c)}:
            self._fenced = {}
            read = await search(self._log, {c.request.id: each for c, each in searches.items()})
            for claim in filter(self._is_ours, searches):
                if read:
                    self._resume(claim, searches[claim])
                else:
                    self._fence(claim)  # which also finds out if the topic is gone
        self._fenced = {}
        self._searching = False

    def _resume(self, claim: Claim, result: Search) -> None:
        found = result.found
        # The owner of another copy of the request then answers for it.
        is_overruled = found.fold.epoch > claim.epoch or found.holder not in (0, self._holder)
        if found.fold.ended or is_overruled:
            self._close(claim)
        elif result.expired:
            lost = RequestError(
                "the request's engine was lost, and Kafka no longer has its earlier output",
                status=HTTPStatus.GONE,
            )
            self.emit([error_event(claim.request.id, lost)])
        else:
            self._start(claim, found.history)

    def _release(self, claim: Claim) -> None:
        if history := self._worker.drop(claim.request.id):
            self._send(claim, history.fence(claim.request.id, release=True))

    def _on_refusal(self, event: Event, error: RefusedError) -> None:
        request_id = event.request_id
        if not (claim := self._claims.get(request_id)):
            return
        self._worker.drop(request_id)
        reason = f"the request's output cannot be sent: {error}"
        if isinstance(error, OversizeError) and not event.HasField("error"):
            self.emit([error_event(request_id, TooLargeError(reason))])
        else:
            self._forget(claim)
            self._tasks.create_task(self._bury(claim.item, reason))

    async def _bury(self, item: WorkItem, reason: str) -> None:
        await self._log.dead_letter(item.record, reason)
        item.close()

    async def _discard(self, item: WorkItem) -> None:
        """A task, since no item may be closed while one is begun."""
        item.close()

    def _close(self, claim: Claim, offset: int = 0) -> None:
        if self._is_ours(claim):
            self._forget(claim)
            claim.item.close()

    def _is_ours(self, claim: Claim) -> bool:
        return claim.item in self._claim_of

    def _forget(self, claim: Claim) -> None:
        del self._claims[claim.request.id], self._claim_of[claim.item]
