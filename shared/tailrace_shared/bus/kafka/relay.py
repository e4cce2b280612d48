"""The failover protocol: from a work queue's records to the worker, and from it to the log."""

import asyncio
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

from tailrace_shared.bus.interface import Worker
from tailrace_shared.bus.kafka.names import Names
from tailrace_shared.bus.kafka.outbox import Log, Outbox, Stored
from tailrace_shared.bus.kafka.records import MalformedError, Partition, parse
from tailrace_shared.bus.kafka.recovery import Search, search
from tailrace_shared.bus.kafka.work_queue import Item
from tailrace_shared.errors import RequestError
from tailrace_shared.events import ID_BYTES, History, cancelled_event, error_event
from tailrace_shared.v1.events_pb2 import Event, Fence, Request


@dataclass(slots=True, eq=False)
class Claim:
    """This engine's hold on a request. Its item's generation is the epoch of its events."""

    item: Item
    request: Request
    reply: Partition
    # Until the item is confirmed: a zombie's commit fails, so it sends nothing.
    held: list[tuple[Event, Stored | None]] | None = field(default_factory=list)


class Relay:
    def __init__(
        self,
        worker: Worker,
        log: Log,
        names: Names,
        cancelled: Container[bytes],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._worker, self._log, self._names = worker, log, names
        self._cancelled, self._tasks = cancelled, tasks
        self._outbox = Outbox(log, tasks, self._give_up)
        self._claims: dict[bytes, Claim] = {}
        self._claim_of: dict[Item, Claim] = {}
        self._fenced: dict[Claim, Search] = {}
        self._searching = self._leaving = False

    @property
    def settled(self) -> bool:
        """Whether every event so far is stored."""
        return self._outbox.empty and not any(claim.held for claim in self._claims.values())

    def begin(self, item: Item) -> None:
        try:
            request = self._parse(item)
        except MalformedError as error:
            self._tasks.create_task(self._bury(item, str(error)))
            return
        claim = Claim(item, request, Partition(request.reply.topic, request.reply.partition))
        self._claims[request.id] = self._claim_of[item] = claim
        if item.inherited:
            self._fence(claim)
        else:
            self._start(claim, History())  # the prefill overlaps the commit

    def confirm(self, item: Item) -> None:
        if claim := self._claim_of.get(item):
            held, claim.held = claim.held or [], None
            for event, then in held:
                self._outbox.put(claim.reply, event, then)

    def abandon(self, item: Item) -> None:
        if claim := self._claim_of.get(item):
            self._release(claim)
            self._forget(claim)

    def release_all(self) -> None:
        """Stop work, and tell the next owners that no request killed this engine."""
        self._leaving = True
        for claim in self._claims.values():
            self._release(claim)

    def emit(self, events: Sequence[Event], then: Stored | None = None) -> None:
        for event in events:
            if claim := self._claims.get(event.request_id):
                self._send(claim, event, partial(self._close, claim) if event.finish else then)

    def _parse(self, item: Item) -> Request:
        request = parse(Request, item.record.value)
        if len(request.id) != ID_BYTES:
            raise MalformedError(f"the request's id has {len(request.id)} bytes, not {ID_BYTES}")
        if request.id in self._claims:
            raise MalformedError("another open request has the same id")
        if self._names.kind(request.reply.topic) != "replies":
            raise MalformedError(
                f"the reply topic must be a legal name under {self._names.prefix}.replies, "
                f"not {request.reply.topic[:300]!r}"
            )
        return request

    def _start(self, claim: Claim, history: History) -> None:
        if claim.request.id in self._cancelled:
            self.emit([cancelled_event(claim.request.id)])
        elif not self._leaving:
            self._worker.start(claim.request, history)

    def _send(self, claim: Claim, event: Event, then: Stored | None = None) -> None:
        event.epoch = claim.item.generation
        if claim.held is None:
            self._outbox.put(claim.reply, event, then)
        else:
            claim.held.append((event, then))

    def _fence(self, claim: Claim) -> None:
        """Whatever an earlier owner writes after this is dropped, so what came before is final."""
        fence = Event(request_id=claim.request.id, fence=Fence(takeover=True))
        self._send(claim, fence, partial(self._fenced_at, claim))

    def _fenced_at(self, claim: Claim, offset: int) -> None:
        span = range(min(claim.request.reply.offset, offset), offset + 1)
        self._fenced[claim] = Search(claim.reply, span)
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
        self._fenced, self._searching = {}, False

    def _resume(self, claim: Claim, result: Search) -> None:
        if result.found.fold.ended:
            self._close(claim)
        elif result.expired:
            lost = RequestError(
                "the request's engine was lost, and its earlier output has expired",
                status=HTTPStatus.GONE,
            )
            self.emit([error_event(claim.request.id, lost)])
        else:
            self._start(claim, result.found.history)

    def _release(self, claim: Claim) -> None:
        if history := self._worker.drop(claim.request.id):
            self._send(claim, history.fence(claim.request.id, release=True))

    def _give_up(self, request_id: bytes, reason: str) -> None:
        if claim := self._claims.get(request_id):
            self._worker.drop(request_id)
            self._forget(claim)
            self._tasks.create_task(self._bury(claim.item, reason))

    async def _bury(self, item: Item, reason: str) -> None:
        await self._log.dead_letter(item.record, reason)
        item.close()

    def _close(self, claim: Claim, offset: int = 0) -> None:
        if self._is_ours(claim):
            self._forget(claim)
            claim.item.close()

    def _is_ours(self, claim: Claim) -> bool:
        return claim.item in self._claim_of

    def _forget(self, claim: Claim) -> None:
        del self._claims[claim.request.id], self._claim_of[claim.item]
