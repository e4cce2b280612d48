"""Making events, and the one rule by which every reader accepts them."""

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
CONTINUATION_VERSION = 2  # of a request that goes on from what another one made
ID_BYTES = 16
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


@dataclass(slots=True)
class Fold:
    """Picks one request's true history out of a log with repeats, gaps and zombies' writes."""

    epoch: int = 0
    count: int = 0
    ended: bool = False

    def accept(self, event: Event) -> bool:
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
    """What a request has been through. Deaths are of engines or cores, since its last token."""

    tokens: list[int] = field(default_factory=list)
    deaths: int = 0
    deaths_alone: int = 0
    fingerprint: str = ""  # of the weights that it must stay with

    @classmethod
    def of(cls, request: Request) -> "History":
        return cls(list(request.generated), fingerprint=request.fingerprint)

    def fence(self, request_id: bytes, *, release: bool) -> Event:
        """To let go of the request, or to count a death in advance before it runs alone."""
        fence = Fence(release=release, deaths_alone=self.deaths_alone + (not release))
        return Event(request_id=request_id, start=len(self.tokens), fence=fence)

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self.deaths = self.deaths_alone = 0


@dataclass(slots=True)
class HistoryFold:
    """Rebuilds a request's history from its events."""

    history: History = field(default_factory=History)
    fold: Fold = field(default_factory=Fold)
    released: bool = False
    holder: int = 0  # the engine whose fence opened the latest epoch, if one did

    @classmethod
    def of(cls, request: Request) -> "HistoryFold":
        return cls(History.of(request), Fold(count=len(request.generated)))

    def accept(self, event: Event) -> None:
        if event.fence.takeover:
            if event.epoch > self.fold.epoch:
                self.history.deaths += not self.released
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
