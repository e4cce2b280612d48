"""Makes events, and holds the one rule by which every reader accepts or drops them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import (
    FINISH_REASON_CANCELLED,
    FINISH_REASON_ERROR,
    Error,
    Event,
    Fence,
    Request,
)

FORMAT_VERSION = 1
CONTINUATION_VERSION = 2  # of a request that was handed over, or that continues an earlier one
IMAGES_VERSION = 3  # of a request that has images
EPOCHS_PER_HANDOVER = 2**32  # more than a consumer group can have generations
ID_BYTES = 16
# These end a request wherever it is, so their events are accepted at any token index.
ABRUPT = (FINISH_REASON_CANCELLED, FINISH_REASON_ERROR)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def expired() -> RequestError:
    return RequestError("the request passed its deadline", status=HTTPStatus.GATEWAY_TIMEOUT)


def cancelled_event(request_id: bytes) -> Event:
    return Event(request_id=request_id, finish=FINISH_REASON_CANCELLED)


def error_event(request_id: bytes, error: RequestError) -> Event:
    payload = Error(status=error.status, message=error.message, param=error.param)
    return Event(request_id=request_id, finish=FINISH_REASON_ERROR, error=payload)


def version_of(request: Request) -> int:
    """The lowest version that the request needs, so that as many releases as possible read it."""
    if request.images:
        return IMAGES_VERSION
    return CONTINUATION_VERSION if request.handovers or request.generated else FORMAT_VERSION


def next_copy(request: Request, *, handovers: int, fingerprint: str) -> Request:
    """A copy for another engine. Its events win over those of copies with so many `handovers`."""
    copy = Request()
    copy.CopyFrom(request)
    copy.handovers = handovers + 1
    copy.fingerprint = fingerprint
    copy.version = version_of(copy)
    return copy


@dataclass(slots=True)
class Fold:
    """Filters one request's events, so that each token is seen once and in order.

    The log may hold repeats, gaps, and the events of an engine that had already lost the request.
    Such an engine has a lower epoch than the one that took over.
    """

    epoch: int = 0  # the highest so far
    count: int = 0  # of the tokens accepted so far
    ended: bool = False

    def accept(self, event: Event) -> bool:
        """Whether the event is the next part of the answer. Pass every event, in stored order."""
        if self.ended or event.epoch < self.epoch:
            return False
        self.epoch = event.epoch
        if event.finish not in ABRUPT:
            if event.start != self.count:
                return False
            self.count += len(event.tokens.ids)
        self.ended = bool(event.finish)
        return True


@dataclass(slots=True)
class History:
    """What an engine must know to go on with a request that has run before."""

    tokens: list[int] = field(default_factory=list)  # generated so far
    deaths: int = 0  # of engines or cores that held the request, since its last token
    deaths_alone: int = 0  # of those that were running no other request
    fingerprint: str = ""  # of the weights that the request must stay with

    @classmethod
    def of(cls, request: Request) -> "History":
        return cls(list(request.generated), fingerprint=request.fingerprint)

    def fence(self, request_id: bytes, *, release: bool) -> Event:
        """An event with no tokens that tells the request's next owner how to count deaths.

        With `release`, the engine lets go of the request in good health. Without it, the request is
        about to run alone, and a death is counted in advance, since a dead engine cannot count it.
        """
        deaths_alone = self.deaths_alone if release else self.deaths_alone + 1
        fence = Fence(release=release, deaths_alone=deaths_alone)
        return Event(request_id=request_id, start=len(self.tokens), fence=fence)

    def extend(self, tokens: Sequence[int]) -> None:
        """Add new tokens. They show that the request can run, so its deaths are forgotten."""
        self.tokens += tokens
        self.deaths = 0
        self.deaths_alone = 0


@dataclass(slots=True)
class HistoryFold:
    """Rebuilds a request's history from its events."""

    history: History = field(default_factory=History)
    fold: Fold = field(default_factory=Fold)
    released: bool = False  # whether the last accepted event was a release fence
    holder: int = 0  # the engine whose takeover fence opened the latest epoch, or 0 if none did

    @classmethod
    def of(cls, request: Request) -> "HistoryFold":
        return cls(History.of(request), Fold(count=len(request.generated)))

    def accept(self, event: Event) -> None:
        if event.fence.takeover:
            if event.epoch > self.fold.epoch:
                if not self.released:
                    self.history.deaths += 1
                self.fold.epoch = event.epoch
                self.holder = event.fence.holder
                self.released = False
            return
        if event.epoch > self.fold.epoch:
            self.holder = 0
        if self.fold.accept(event):
            self.released = event.fence.release
            self.history.fingerprint = event.fingerprint or self.history.fingerprint
            if event.tokens.ids:
                self.history.extend(event.tokens.ids)
            elif event.HasField("fence"):
                self.history.deaths_alone = event.fence.deaths_alone
