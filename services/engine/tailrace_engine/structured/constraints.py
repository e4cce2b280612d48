"""Makes each request's masks on other threads, so that a slow grammar delays only its request."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tailrace_engine.messages import AddRequest
from tailrace_engine.structured.lanes import LaneKind, Lanes
from tailrace_engine.structured.look_ahead import LookAhead
from tailrace_engine.structured.masks import Constraint, Matcher, allows
from tailrace_shared.errors import first_line

SLOW_SECONDS = 0.002  # of CPU time for a mask, on average; a JSON schema takes far less
MASKS_AVERAGED = 8
# A step waits this long for masks that are usually quick, and a little longer for each of them.
WAIT_SECONDS = 0.001
WAIT_SECONDS_PER_MASK = 0.0002
IDLE_SECONDS = 0.005  # it is short because the core reads no commands while it waits
REPLAY_SLICE_SECONDS = 0.001
REPLAY_PAUSE_SECONDS = 0.0001  # lets the core's thread have the GIL

COMPILING = LaneKind("compiling", width=4, overdue_seconds=0.1)
QUICK = LaneKind("quick masks", width=1, overdue_seconds=0.01)


def lane_for(seconds: float) -> LaneKind:
    """Slow masks have a lane for each power of ten, so none queues behind much slower ones."""
    if seconds < SLOW_SECONDS:
        return QUICK
    scale = 10 ** (1 + int(math.log10(seconds / SLOW_SECONDS)))
    overdue_seconds = QUICK.overdue_seconds * scale
    return LaneKind("slow masks", width=1, overdue_seconds=overdue_seconds, in_background=True)


@dataclass(slots=True, eq=False)
class Progress:
    """How far a request is in its constraint. At most one thread works on it at a time."""

    add: AddRequest
    unread: deque[int]  # tokens that the constraint has yet to consume
    constraint: Constraint = field(init=False)
    mask: bytes | None = None  # for the next token
    look_ahead: LookAhead | None = None
    error: str = ""
    seconds: float = 0  # the moving average for a mask
    was_slow: bool = False
    is_new: bool = True  # the scheduler does not have it yet
    is_removed: bool = False

    @property
    def is_ready(self) -> bool:
        return bool(self.mask or self.error)

    def consume_token(self) -> None:
        # A mask tries every token, so consuming one is quick if the masks so far were.
        self.constraint.append(self.unread.popleft(), may_be_slow=self.was_slow)

    def stop_looking_ahead(self) -> None:
        if self.look_ahead:
            self.look_ahead.is_ready = True
            self.look_ahead = None

    def observe(self, seconds: float) -> None:
        self.seconds += (seconds - self.seconds) / MASKS_AVERAGED
        self.was_slow |= self.seconds >= SLOW_SECONDS


class Ready(NamedTuple):
    """A request that has its next mask, or has failed."""

    add: AddRequest
    is_new: bool
    error: str


class Constraints:
    """Only the core's thread may call the public methods, and only the `wait` ones block it."""

    def __init__(self, compile_grammar: Callable[[str], Matcher], vocab_size: int) -> None:
        self._compile_grammar = compile_grammar
        self._vocab_size = vocab_size
        self._lanes = Lanes()
        self._requests: dict[int, Progress] = {}
        self._all_made = threading.Condition()  # guards the next two
        self._awaited: set[Progress | LookAhead] = set()
        self._finished: dict[Progress, None] = {}  # an ordered set
        self.num_new = 0  # requests that still wait for their first mask

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._requests

    @property
    def is_empty(self) -> bool:
        return not self._requests

    def add(self, add: AddRequest) -> None:
        """Start on a request's first mask. It joins the scheduler once that is ready."""
        progress = Progress(add, deque(add.generated))
        self._requests[add.id] = progress
        self.num_new += 1
        self._submit(progress, COMPILING, self._compile)

    def extend(self, request_id: int, tokens: list[int]) -> None:
        """Start on the mask that follows `tokens`, which were sampled under the last one."""
        progress = self._requests[request_id]
        progress.mask = None
        progress.unread += tokens
        progress.stop_looking_ahead()
        self._submit(progress, lane_for(progress.seconds), self._make_mask)

    def look_ahead(self, request_id: int, draft: list[int]) -> bool:
        """Start on the masks that follow a draft's tokens. Return False if it should be dropped."""
        progress = self._requests[request_id]
        progress.stop_looking_ahead()
        if progress.was_slow or not progress.mask or not allows(progress.mask, draft[0]):
            return False
        progress.look_ahead = LookAhead(progress.constraint.copy(), draft)
        self._submit_work(progress.add, QUICK, partial(self._look_ahead, progress.look_ahead))
        return True

    def remove(self, request_id: int) -> None:
        progress = self._requests.pop(request_id, None)
        if progress:
            progress.is_removed = True
            progress.stop_looking_ahead()
            self._mark_not_new(progress)

    def is_slow(self, request_id: int) -> bool:
        return self._requests[request_id].seconds >= SLOW_SECONDS

    def masks(self, request_id: int) -> list[bytes]:
        """Return the mask for the next token, and any that are made for those after a draft's.

        The list is empty if the first is not made yet. `ready` will report the request once it is.
        """
        progress = self._requests[request_id]
        if not progress.mask:
            return []
        return [progress.mask, *(progress.look_ahead.masks if progress.look_ahead else ())]

    def ready(self) -> list[Ready]:
        """Return the requests that have become ready since the last call."""
        self._lanes.replace_overdue()
        with self._all_made:
            finished = self._finished
            self._finished = {}
        ready = []
        for progress in finished:
            # A mask that came in time has been used, and the next may be under way.
            if progress.is_ready and not progress.is_removed:
                ready.append(Ready(progress.add, progress.is_new, progress.error))
                self._mark_not_new(progress)
        return ready

    def wait_for_masks(self, request_ids: Iterable[int]) -> None:
        """Wait briefly for these requests' masks, unless they are known to be slow."""
        self._lanes.replace_overdue()
        quick = [self._requests[each] for each in request_ids if not self.is_slow(each)]
        with self._all_made:
            ahead = [progress.look_ahead for progress in quick if progress.look_ahead]
            self._awaited = {each for each in quick if not each.is_ready}
            self._awaited.update(each for each in ahead if not each.is_ready)
            if self._awaited:
                num_masks = len(self._awaited) + sum(len(each.draft) for each in ahead)
                self._all_made.wait(WAIT_SECONDS + WAIT_SECONDS_PER_MASK * num_masks)
                self._awaited.clear()

    def wait_for_any(self) -> None:
        """Wait briefly for any mask. It is for when the core has nothing else to do."""
        with self._all_made:
            if self._requests and not self._finished:
                self._all_made.wait(IDLE_SECONDS)

    def _mark_not_new(self, progress: Progress) -> None:
        if progress.is_new:
            progress.is_new = False
            self.num_new -= 1

    def _submit(self, progress: Progress, lane: LaneKind, task: Callable[[Progress], None]) -> None:
        self._submit_work(progress.add, lane, partial(self._run, progress, task))

    def _submit_work(self, add: AddRequest, lane: LaneKind, work: Callable[[], None]) -> None:
        if add.sampling.grammar:
            # The choices of one call share a grammar, so they count as one group in a lane.
            self._lanes.submit(add.tenant, lane, hash(add.sampling.grammar), work)
        else:
            work()  # a mask for bad words alone costs less than switching threads

    def _run(self, progress: Progress, task: Callable[[Progress], None]) -> None:
        if progress.is_removed:
            return
        try:
            task(progress)
        except BaseException as error:  # a panic in Rust is not an Exception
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
        """Consume the output that a request arrived with, in slices, so that others can run."""
        deadline = time.monotonic() + REPLAY_SLICE_SECONDS
        while progress.unread:
            began = time.thread_time()
            progress.consume_token()
            if not progress.was_slow:  # from then on, the time is spent on llguidance's thread
                progress.observe(time.thread_time() - began)
            if time.monotonic() > deadline:
                time.sleep(REPLAY_PAUSE_SECONDS)
                lane = lane_for(progress.seconds) if progress.was_slow else COMPILING
                self._submit(progress, lane, self._replay)
                return
        self._make_mask(progress)

    def _make_mask(self, progress: Progress) -> None:
        began = time.thread_time()
        while progress.unread:
            progress.consume_token()
        mask = progress.constraint.mask()
        progress.observe(time.thread_time() - began)
        self._finish(progress, mask)

    def _look_ahead(self, look_ahead: LookAhead) -> None:
        with suppress(BaseException):  # the request fails only if it does go this way
            look_ahead.run()
        with self._all_made:
            look_ahead.is_ready = True
            self._stop_awaiting(look_ahead)

    def _finish(self, progress: Progress, mask: bytes | None, error: str = "") -> None:
        with self._all_made:
            progress.mask = mask
            progress.error = error
            self._finished[progress] = None
            self._stop_awaiting(progress)

    def _stop_awaiting(self, done: Progress | LookAhead) -> None:
        self._awaited.discard(done)
        if not self._awaited:  # waking the core for each would cost more than the masks do
            self._all_made.notify()
