"""Tells a request that crashes the core from the others that were in its batch."""

from http import HTTPStatus

from tailrace_engine.worker.tracked_request import TrackedRequest
from tailrace_shared.errors import RequestError

DEATHS_TO_SUSPECT = 2
DEATHS_ALONE_TO_FAIL = 2


class Quarantine:
    """A request that was in a core each time that it died is a suspect.

    Suspects run alone, one after another. One that gets a token is cleared, and one under which
    the core dies again is failed.
    """

    def __init__(self, max_suspects: int) -> None:
        self.running_alone: TrackedRequest | None = None
        self._max_suspects = max_suspects
        self._suspects: dict[TrackedRequest, None] = {}  # an ordered set

    def __contains__(self, tracked: TrackedRequest) -> bool:
        return tracked in self._suspects

    def screen(self, tracked: TrackedRequest) -> None:
        """Keep a request if it is a suspect. Raise RequestError if it is known to kill cores."""
        history = tracked.history
        if history.deaths_alone >= DEATHS_ALONE_TO_FAIL:
            raise RequestError(
                "the request was failed because it killed its engine twice while running alone",
                status=HTTPStatus.INTERNAL_SERVER_ERROR,
            )
        # No more than one batch can have been running, so the rest of a long queue is innocent.
        has_room = len(self._suspects) < self._max_suspects
        if history.deaths_alone or (history.deaths >= DEATHS_TO_SUSPECT and has_room):
            self._suspects[tracked] = None

    def pick_next(self) -> TrackedRequest | None:
        """Choose the suspect that runs alone next, if there is one."""
        self.running_alone = next(iter(self._suspects), None)
        return self.running_alone

    def clear(self, tracked: TrackedRequest) -> None:
        self._suspects.pop(tracked, None)
        if tracked is self.running_alone:
            self.running_alone = None
