"""Makes each request's masks on other threads, so that a slow grammar delays only its request."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tailrace_engine.messages import AddRequest
from tailrace_engine.structured.lanes import LaneKind, Lanes
from tailrace_engine.structured.masks import Constraint, Matcher
from tailrace_shared.errors import first_line

SLOW_SECONDS = 0.002  # of CPU time for a mask, on average; a JSON schema takes far less
MASKS_AVERAGED = 8
# How long a step waits for masks that are usually quick: this much, and more for each of them.
WAIT_SECONDS = 0.001
WAIT_SECONDS_PER_MASK = 0.0002
IDLE_SECONDS = 0.005  # new commands are not read while the core waits
REPLAY_SLICE_SECONDS = 0.001
REPLAY_PAUSE_SECONDS = 0.0001  # lets the core's thread have the GIL

COMPILING = LaneKind("compiling", width=4, overdue_seconds=0.1)
QUICK = LaneKind("quick masks", width=1, overdue_seconds=0.01)


def lane_for(seconds: float) -> LaneKind:
    """Slow masks have a lane for each power of ten, so none queues behind much slower ones."""
    if seconds < SLOW_SECONDS:
        return QUICK
    scale = 10 ** (1 + int(math.log10(seconds / SLOW_SECONDS)))
    return LaneKind("slow masks", 1, QUICK.overdue_seconds * scale, in_background=True)


@dataclass(slots=True, eq=False)
class Progress:
    """One request's way through its constraint. At most one thread works on it at a time."""

    add: AddRequest
    unread: deque[int]  # tokens that the constraint has yet to take
    constraint: Constraint = field(init=False)
    mask: bytes | None = None  # for the next token
    error: str = ""
    seconds: float = 0  # the moving average for a mask
    was_slow: bool = False
    is_new: bool = True  # the scheduler does not have it yet
    is_removed: bool = False

    @property
    def is_ready(self) -> bool:
        return bool(self.mask or self.error)

    def take_token(self) -> None:
        # A mask tries every token, so taking one is quick if the masks so far were.
        self.constraint.append(self.unread.popleft(), may_be_slow=self.was_slow)

    def count(self, seconds: float) -> None:
        self.seconds += (seconds - self.seconds) / MASKS_AVERAGED
        self.was_slow |= self.seconds >= SLOW_SECONDS


class Ready(NamedTuple):
    """A request that has its next mask, or has failed."""

    add: AddRequest
    is_new: bool
    error: str


class Constraints:
    """Public methods are for the core's thread, and only those named `wait` block it."""

    def __init__(self, compile_grammar: Callable[[str], Matcher], vocab_size: int) -> None:
        self._compile_grammar = compile_grammar
        self._vocab_size = vocab_size
        self._lanes = Lanes()
        self._requests: dict[int, Progress] = {}
        self._all_made = threading.Condition()  # guards the next two
        self._awaited: set[Progress] = set()
        self._finished: dict[Progress, None] = {}  # an ordered set
        self.num_new = 0

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    def add(self, add: AddRequest) -> None:
        """Start on a request's first mask. It joins the scheduler once that is ready."""
        progress = Progress(add, deque(add.generated))
        self._requests[add.id] = progress
        self.num_new += 1
        self._submit(progress, COMPILING, self._compile)

    def extend(self, request_id: int, tokens: list[int]) -> None:
        """Start on the mask that follows `tokens`, which were drawn under the last one."""
        progress = self._requests[request_id]
        progress.mask = None
        progress.unread += tokens
        self._submit(progress, lane_for(progress.seconds), self._make_mask)

    def remove(self, request_id: int) -> None:
        if progress := self._requests.pop(request_id, None):
            progress.is_removed = True
            self.num_new -= progress.is_new

    def is_slow(self, request_id: int) -> bool:
        return self._requests[request_id].seconds >= SLOW_SECONDS

    def mask(self, request_id: int) -> bytes | None:
        """None if it is not ready. `ready` will then report the request."""
        return self._requests[request_id].mask

    def ready(self) -> list[Ready]:
        """The requests that have become ready since the last call."""
        self._lanes.tend()
        with self._all_made:
            finished = self._finished
            self._finished = {}
        ready = []
        for progress in finished:
            # A mask that came in time has been used, and the next may be under way.
            if progress.is_ready and not progress.is_removed:
                ready.append(Ready(progress.add, progress.is_new, progress.error))
                self.num_new -= progress.is_new
                progress.is_new = False
        return ready

    def wait_for_masks(self, request_ids: Iterable[int]) -> None:
        """Wait briefly for those that are usually quick."""
        self._lanes.tend()
        quick = [self._requests[each] for each in request_ids if not self.is_slow(each)]
        with self._all_made:
            self._awaited = {progress for progress in quick if not progress.is_ready}
            if self._awaited:
                self._all_made.wait(WAIT_SECONDS + WAIT_SECONDS_PER_MASK * len(self._awaited))
                self._awaited.clear()

    def wait_for_any(self) -> None:
        """Wait briefly, when the core has nothing else to do."""
        with self._all_made:
            if self._requests and not self._finished:
                self._all_made.wait(IDLE_SECONDS)

    def _submit(self, progress: Progress, lane: LaneKind, task: Callable[[Progress], None]) -> None:
        add = progress.add
        work = partial(self._run, progress, task)
        if add.sampling.grammar:
            # The choices of one call share a grammar, and so take one turn between them.
            self._lanes.submit(add.tenant, lane, hash(add.sampling.grammar), work)
        else:
            work()  # bad words alone cost less than a change of thread

    def _run(self, progress: Progress, task: Callable[[Progress], None]) -> None:
        if progress.is_removed:
            return
        try:
            task(progress)
        except BaseException as error:  # a panic in Rust is no Exception
            self._finish(progress, None, first_line(error))

    def _compile(self, progress: Progress) -> None:
        grammar = progress.add.sampling.grammar
        matcher = self._compile_grammar(grammar) if grammar else None
        progress.constraint = Constraint(progress.add, matcher, self._vocab_size)
        if matcher:
            self._replay(progress)
        else:
            self._make_mask(progress)

    def _replay(self, progress: Progress) -> None:
        """Take the output that a request arrived with, in slices, so that others get turns."""
        deadline = time.monotonic() + REPLAY_SLICE_SECONDS
        while progress.unread:
            began = time.thread_time()
            progress.take_token()
            if not progress.was_slow:  # from then on, the time is spent on llguidance's thread
                progress.count(time.thread_time() - began)
            if time.monotonic() > deadline:
                time.sleep(REPLAY_PAUSE_SECONDS)
                lane = lane_for(progress.seconds) if progress.was_slow else COMPILING
                self._submit(progress, lane, self._replay)
                return
        self._make_mask(progress)

    def _make_mask(self, progress: Progress) -> None:
        began = time.thread_time()
        while progress.unread:
            progress.take_token()
        mask = progress.constraint.mask()
        progress.count(time.thread_time() - began)
        self._finish(progress, mask)

    def _finish(self, progress: Progress, mask: bytes | None, error: str = "") -> None:
        with self._all_made:
            progress.mask = mask
            progress.error = error
            self._finished[progress] = None
            self._awaited.discard(progress)
            if not self._awaited:  # waking the core for each would cost more than the masks do
                self._all_made.notify()
