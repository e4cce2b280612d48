"""Making events, and the one rule by which every reader accepts them."""

import time
from dataclasses import dataclass
from http import HTTPStatus

from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import (
    FINISH_REASON_CANCELLED,
    FINISH_REASON_ERROR,
    Error,
    Event,
)

FORMAT_VERSION = 1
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
