"""Tells a request that kills cores from the batch-mates that die with it."""

from http import HTTPStatus

from tailrace_engine.worker.tracked_request import TrackedRequest
from tailrace_shared.errors import RequestError

DEATHS_TO_SUSPECT = 2
DEATHS_ALONE_TO_FAIL = 2


class Quarantine:
    """Suspects run alone, one after another, each until its next token."""

    def __init__(self, capacity: int) -> None:
        self.on_trial: TrackedRequest | None = None
        self._capacity = capacity
        self._suspects: dict[TrackedRequest, None] = {}

    def screen(self, job: TrackedRequest) -> None:
        """Take in a job if it is a suspect. Raises RequestError if it is proven guilty."""
        history = job.history
        if history.deaths_alone >= DEATHS_ALONE_TO_FAIL:
            raise RequestError(
                "the request was failed because it killed its engine twice while running alone",
                status=HTTPStatus.INTERNAL_SERVER_ERROR,
            )
        # No more than one batch can have been running. The rest of a long queue is innocent.
        room = len(self._suspects) < self._capacity
        if history.deaths_alone or (history.deaths >= DEATHS_TO_SUSPECT and room):
            self._suspects[job] = None

    def next_trial(self) -> TrackedRequest | None:
        self.on_trial = next(iter(self._suspects), None)
        return self.on_trial

    def discharge(self, job: TrackedRequest) -> None:
        self._suspects.pop(job, None)
        if job is self.on_trial:
            self.on_trial = None
