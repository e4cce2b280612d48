"""Threads for work whose cost is unknown until it runs, and that cannot be interrupted.

A lane is a queue of such work with a few threads of its own. Work that runs past its lane's time
limit is overdue: it keeps its thread, at a low priority, and the queue gets another thread.
"""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

MAX_THREADS = 8  # in one lane, overdue ones included
MAX_THREADS_FOR_A_GROUP = 2
IDLE_THREAD_SECONDS = 1.0
BACKGROUND_NICENESS = 10

Work = Callable[[], None]  # must not raise


class LaneKind(NamedTuple):
    name: str
    width: int  # threads, not counting overdue ones
    overdue_seconds: float
    in_background: bool = False


class LaneThread(threading.Thread):
    """A thread whose priority may be lowered at any time."""


@dataclass(slots=True)
class Run:
    group: int
    began: float
    is_overdue: bool = False


class Lane:
    """Groups of work take turns in it. The caller of a public method must hold the lock."""

    def __init__(self, kind: LaneKind, lock: threading.Lock) -> None:
        self._kind = kind
        self._has_work = threading.Condition(lock)
        self._queues: dict[int, deque[Work]] = {}
        self._runs: dict[int, Run] = {}  # by native thread id
        self._num_threads = 0

    @property
    def is_empty(self) -> bool:
        return not (self._num_threads or self._queues)

    def push(self, group: int, work: Work) -> None:
        self._queues.setdefault(group, deque()).append(work)

    def replace_overdue(self) -> None:
        now = time.monotonic()
        for thread_id, run in self._runs.items():
            if not run.is_overdue and now - run.began > self._kind.overdue_seconds:
                run.is_overdue = True
                lower_priority(thread_id)
        self.wake_or_start_thread()

    def wake_or_start_thread(self) -> None:
        if self._next_group() is None:
            return
        if self._num_threads > len(self._runs):
            self._has_work.notify()
            return
        num_overdue = sum(run.is_overdue for run in self._runs.values())
        if self._num_threads < min(MAX_THREADS, self._kind.width + num_overdue):
            LaneThread(target=self._serve, name=self._kind.name, daemon=True).start()
            self._num_threads += 1

    def _next_group(self) -> int | None:
        running = [run.group for run in self._runs.values()]
        for group in self._queues:
            if running.count(group) < MAX_THREADS_FOR_A_GROUP:
                return group
        return None

    def _serve(self) -> None:
        thread_id = threading.get_native_id()
        if self._kind.in_background:
            lower_priority(thread_id)
        while self._run_next(thread_id):
            pass

    def _run_next(self, thread_id: int) -> bool:
        """Return whether the thread should go on."""
        with self._has_work:
            self._has_work.wait_for(lambda: self._next_group() is not None, IDLE_THREAD_SECONDS)
            group = self._next_group()
            if group is None:
                self._num_threads -= 1
                return False
            queue = self._queues.pop(group)
            work = queue.popleft()
            if queue:
                self._queues[group] = queue
            self._runs[thread_id] = Run(group, time.monotonic())
        work()
        with self._has_work:
            if not self._runs.pop(thread_id).is_overdue:
                return True
            # Without privileges, a thread cannot get its priority back.
            self._num_threads -= 1
            return False


class Lanes:
    """Each tenant has its own lane of each kind, so it never queues behind another tenant."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: dict[tuple[str, LaneKind], Lane] = {}

    def submit(self, tenant: str, kind: LaneKind, group: int, work: Work) -> None:
        with self._lock:
            if (tenant, kind) not in self._lanes:
                self._lanes[tenant, kind] = Lane(kind, self._lock)
            lane = self._lanes[tenant, kind]
            lane.push(group, work)
            # A new thread inherits its maker's priority, so a lane's own thread never makes one.
            if not isinstance(threading.current_thread(), LaneThread):
                lane.wake_or_start_thread()

    def replace_overdue(self) -> None:
        """Start the threads that queued work needs. Call it often while any work is unfinished."""
        with self._lock:
            for key, lane in list(self._lanes.items()):
                lane.replace_overdue()
                if lane.is_empty:
                    del self._lanes[key]


def lower_priority(thread_id: int) -> None:
    """The CPU kernels use every core and wait for each other, so one busy thread slows them all."""
    if sys.platform == "linux":  # elsewhere a thread has no niceness of its own
        with contextlib.suppress(OSError):
            usual = os.getpriority(os.PRIO_PROCESS, os.getpid())
            os.setpriority(os.PRIO_PROCESS, thread_id, usual + BACKGROUND_NICENESS)
