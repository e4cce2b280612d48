"""The failover protocol. It takes requests from a work queue to the worker, and events back.

Every event carries an *epoch*: the consumer group's generation in which its engine took the
request, plus 2^32 for each handover. A reader that has seen an epoch drops the events of lower
ones (`events.Fold`). A *fence* is an event with no tokens; a takeover fence opens a new epoch.

The promise is that a reader who folds a request's events sees one answer, from one set of weights,
with no token lost, repeated or changed, whichever engines die or freeze. These rules keep it:

1. No event is sent until its request is committed as open. Otherwise the next owner would take the
   request for a new one, and answer it a second time. A zombie's commit fails, so it sends nothing.
2. The owner of an inherited request first stores a takeover fence, and then reads the log up to
   it. If it read first, a zombie could add a token that readers accept and the new owner missed.
3. A request is closed only once its final event is stored. Otherwise a crash would leave it with
   no end and no owner.
4. An engine that cannot serve a request *hands it over*: it stores a copy in another engine's
   partition, and only then closes its own. If a crash leaves both copies open, the higher epoch
   wins, and within one epoch the first fence. So a gateway may store such a copy at any time too.

The caller must keep the consumer group while it has open requests, because a new group counts its
generations from 1 again and readers would drop its events. The worker's duties are listed in
bus/interface.py. tests/shared/bus/kafka/test_simulation.py checks the promise under random faults.
"""

import asyncio
import secrets
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol

from tailrace_shared.bus.interface import Worker
from tailrace_shared.bus.kafka.engine.outbox import OnStored, Outbox, ReplyLog
from tailrace_shared.bus.kafka.engine.recovery import Recovery, read_histories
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
    EPOCHS_PER_HANDOVER,
    ID_BYTES,
    History,
    HistoryFold,
    cancelled_event,
    error_event,
    next_copy,
)
from tailrace_shared.fleet import fingerprint_for, shortfall
from tailrace_shared.v1.events_pb2 import Event, Fence, Request


class Peers(Protocol):
    """The model's other engines."""

    def has_healthy_for(self, request: Request) -> bool:
        """Whether one of them could go on with the request at once."""

    async def hand_over(self, topic: str, request: Request, is_wanted: Callable[[], bool]) -> bool:
        """Store the request in a partition of an engine that can serve it.

        Returns False if no such engine appears in time, or once `is_wanted` returns False.
        """


@dataclass(slots=True, eq=False)
class OwnedRequest:
    """A request that this engine has to answer or hand over."""

    item: WorkItem
    request: Request
    reply: Partition
    epoch: int
    is_confirmed: bool = False  # whether it is committed as open
    held_events: list[tuple[Event, OnStored | None]] = field(default_factory=list)  # until then
    fingerprint: str = ""  # of the weights that it must stay with, as far as its events say
    unsent_fingerprint: str = ""  # goes out with this engine's first output for the request

    def make_copy(self) -> Request:
        handovers = self.request.handovers
        return next_copy(self.request, handovers=handovers, fingerprint=self.fingerprint)


class FailoverHandler:
    """The `Handler` of an engine's work queues, and the way out for the worker's events."""

    def __init__(
        self,
        *,
        worker: Worker,
        log: ReplyLog,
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
        self.holder_id = secrets.randbits(64)  # names this engine in its takeover fences
        self._outbox = Outbox(log, tasks, self._on_refusal)
        self._owned_by_id: dict[bytes, OwnedRequest] = {}
        self._owned_by_item: dict[WorkItem, OwnedRequest] = {}
        self._to_recover: dict[OwnedRequest, Recovery] = {}  # their takeover fences are stored
        self._is_recovering = False
        self._is_leaving = False

    @property
    def is_flushed(self) -> bool:
        """Whether every event so far is stored."""
        holds_events = any(owned.held_events for owned in self._owned_by_id.values())
        return self._outbox.is_empty and not holds_events

    def begin(self, item: WorkItem) -> None:
        try:
            request = self._parse(item)
        except MalformedError as error:
            self._tasks.create_task(self._dead_letter(item, str(error)))
            return
        epoch = request.handovers * EPOCHS_PER_HANDOVER + item.generation
        # A handover leaves two copies of a request for a moment, and for longer after a crash.
        other_copy = self._owned_by_id.get(request.id)
        if other_copy and other_copy.epoch >= epoch:
            self._close_later(item)
            return
        if other_copy:
            self.abandon(other_copy.item)
            self._close_later(other_copy.item)
        reply = Partition(request.reply.topic, request.reply.partition)
        owned = OwnedRequest(item, request, reply, epoch)
        self._owned_by_id[request.id] = owned
        self._owned_by_item[item] = owned
        if item.inherited or request.handovers or other_copy:
            self._take_over(owned)
        else:
            self._start(owned, History.of(request))  # the prefill runs while the commit is made

    def confirm(self, item: WorkItem) -> None:
        owned = self._owned_by_item.get(item)
        if owned:
            owned.is_confirmed = True
            for event, on_stored in owned.held_events:
                self._outbox.put(owned.reply, event, on_stored)
            owned.held_events.clear()

    def abandon(self, item: WorkItem) -> None:
        owned = self._owned_by_item.get(item)
        if owned:
            self._release(owned)
            self._forget(owned)

    def orphan(self, item: WorkItem) -> None:
        """Let a confirmed request run on. Any other could never send its events, so drop it.

        In both cases its gateway, if it is alive, sends a new request in its place.
        """
        owned = self._owned_by_item.get(item)
        if owned and not owned.is_confirmed:
            self.abandon(item)

    def release_all(self) -> None:
        """Stop all work, and tell the next owners that no request killed this engine."""
        self._is_leaving = True
        for owned in self._owned_by_id.values():
            self._release(owned)

    def offer(self, request_id: bytes, *, was_running: bool) -> None:
        """Hand over a request whose core is down, if another engine can go on with it at once."""
        owned = self._owned_by_id.get(request_id)
        if owned is None or not self._peers.has_healthy_for(owned.make_copy()):
            return
        history = self._worker.drop(request_id)
        if history is None:
            return

        def move(offset: int) -> None:
            self._tasks.create_task(self._move(owned, history))

        # A takeover counts as a death unless it follows a release.
        fence = Fence(release=not was_running, deaths_alone=history.deaths_alone)
        event = Event(request_id=request_id, start=len(history.tokens), fence=fence)
        self._send(owned, event, on_stored=move)

    def emit(self, events: Sequence[Event], on_stored: OnStored | None = None) -> None:
        """Send the events of the requests that this engine still owns, and drop any others.

        `on_stored` is called for each event that is not final.
        """
        for event in events:
            owned = self._owned_by_id.get(event.request_id)
            if owned is None:
                continue
            if owned.unsent_fingerprint and not event.HasField("fence"):
                event.fingerprint = owned.unsent_fingerprint
                owned.fingerprint = owned.unsent_fingerprint
                owned.unsent_fingerprint = ""
            if event.finish:
                self._send_final(owned, event)
            else:
                self._send(owned, event, on_stored)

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

    def _start(self, owned: OwnedRequest, history: History) -> None:
        """Give the request to the worker, or hand it over if this engine cannot serve it."""
        request = owned.request
        if request.id in self._cancelled:
            self.emit([cancelled_event(request.id)])
            return
        if self._is_leaving:
            return
        owned.fingerprint = owned.fingerprint or history.fingerprint
        missing = shortfall(request, self._worker.card, history.fingerprint)
        if missing is None:
            owned.unsent_fingerprint = fingerprint_for(request, self._worker.card)
            self._worker.start(request, history)
            return

        def hand_over(offset: int) -> None:
            self._tasks.create_task(self._hand_over(owned, missing))

        # Without a release fence, the next owner would count this engine as having died.
        self._send(owned, history.fence(request.id, release=True), on_stored=hand_over)

    async def _move(self, owned: OwnedRequest, history: History) -> None:
        """If the healthy engine is gone, the request waits for this one's core after all."""
        copy = owned.make_copy()

        def is_wanted() -> bool:
            return self._still_owns(owned) and self._peers.has_healthy_for(copy)

        if await self._peers.hand_over(owned.item.record.topic, copy, is_wanted):
            self._close(owned)
        elif self._still_owns(owned):
            self._start(owned, history)

    async def _hand_over(self, owned: OwnedRequest, missing: str) -> None:
        copy = owned.make_copy()

        def is_wanted() -> bool:
            return self._still_owns(owned) and copy.id not in self._cancelled

        if await self._peers.hand_over(owned.item.record.topic, copy, is_wanted):
            self._close(owned)
        elif is_wanted():
            error = UnavailableError(f"no engine that is up has {missing}")
            self.emit([error_event(copy.id, error)])
        elif self._still_owns(owned):
            self.emit([cancelled_event(copy.id)])

    def _send(self, owned: OwnedRequest, event: Event, on_stored: OnStored | None = None) -> None:
        event.epoch = owned.epoch
        if owned.is_confirmed:
            self._outbox.put(owned.reply, event, on_stored)
        else:
            owned.held_events.append((event, on_stored))

    def _send_final(self, owned: OwnedRequest, event: Event) -> None:
        self._send(owned, event, on_stored=lambda offset: self._close(owned))

    def _take_over(self, owned: OwnedRequest) -> None:
        """Store a takeover fence, and then recover the request from the events before it.

        Readers drop whatever an earlier owner writes after the fence, so those events are final.
        """
        request = owned.request

        def recover(fence_offset: int) -> None:
            span = range(min(request.reply.offset, fence_offset), fence_offset + 1)
            self._to_recover[owned] = Recovery(request.reply, span, HistoryFold.of(request))
            if not self._is_recovering:
                self._is_recovering = True
                self._tasks.create_task(self._recover_all())

        fence = Fence(takeover=True, holder=self.holder_id)
        self._send(owned, Event(request_id=request.id, fence=fence), on_stored=recover)

    async def _recover_all(self) -> None:
        """Recover requests in batches, so that many share one read of the log."""
        while True:
            batch = {
                owned: recovery
                for owned, recovery in self._to_recover.items()
                if self._still_owns(owned)
            }
            self._to_recover = {}
            if not batch:
                break
            by_id = {owned.request.id: recovery for owned, recovery in batch.items()}
            was_read = await read_histories(self._log, by_id)
            for owned, recovery in batch.items():
                if not self._still_owns(owned):
                    continue
                if was_read:
                    self._resume(owned, recovery)
                else:
                    self._take_over(owned)  # a new fence also shows whether the topic is gone
        self._is_recovering = False

    def _resume(self, owned: OwnedRequest, recovery: Recovery) -> None:
        found = recovery.found
        other_fence_came_first = found.holder not in (0, self.holder_id)
        other_copy_wins = found.fold.epoch > owned.epoch or other_fence_came_first
        if found.fold.ended or other_copy_wins:
            self._close(owned)
        elif recovery.is_incomplete:
            error = RequestError(
                "the request's engine was lost, and Kafka no longer has its earlier output",
                status=HTTPStatus.GONE,
            )
            self.emit([error_event(owned.request.id, error)])
        else:
            self._start(owned, found.history)

    def _release(self, owned: OwnedRequest) -> None:
        """Take the request from the worker, and record that this engine let go in good health."""
        history = self._worker.drop(owned.request.id)
        if history:
            self._send(owned, history.fence(owned.request.id, release=True))

    def _on_refusal(self, event: Event, error: RefusedError) -> None:
        """End the request: with an error event if one could be stored, or as a dead letter."""
        owned = self._owned_by_id.get(event.request_id)
        if owned is None:
            return
        self._worker.drop(event.request_id)
        reason = f"the request's output cannot be sent: {error}"
        if isinstance(error, OversizeError) and not event.HasField("error"):
            self.emit([error_event(event.request_id, TooLargeError(reason))])
        else:
            self._forget(owned)
            self._tasks.create_task(self._dead_letter(owned.item, reason))

    async def _dead_letter(self, item: WorkItem, reason: str) -> None:
        await self._log.dead_letter(item.record, reason)
        item.close()

    def _close_later(self, item: WorkItem) -> None:
        """Close the item in a task, since the queue does not allow it during `begin`."""

        async def close() -> None:
            item.close()

        self._tasks.create_task(close())

    def _close(self, owned: OwnedRequest) -> None:
        if self._still_owns(owned):
            self._forget(owned)
            owned.item.close()

    def _still_owns(self, owned: OwnedRequest) -> bool:
        return owned.item in self._owned_by_item

    def _forget(self, owned: OwnedRequest) -> None:
        del self._owned_by_id[owned.request.id]
        del self._owned_by_item[owned.item]
