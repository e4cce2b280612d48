"""Lets a long computation stop in the middle and go on in a later step.

Transformers' code cannot yield, so it runs in a thread that takes turns with the core's. The two
never compute at once, and the work is cut at the same places whatever a turn's length.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

Inputs = TypeVar("Inputs")
Result = TypeVar("Result")

running_task: ContextVar["PacedTask[Any]"] = ContextVar("running_task")


class CancelledError(Exception):
    pass


def spend(work: int) -> None:
    """Count multiply-adds that the running task has done, and pause if its turn is used up."""
    running_task.get().spend(work)


class PacedTask(Generic[Result]):
    def __init__(self, prepare: Callable[[], Inputs], compute: Callable[[Inputs], Result]) -> None:
        """`prepare` starts at once and takes no turns, so it must not use the back end."""
        self._is_prepared = threading.Event()
        self._task_turn = threading.Semaphore(0)
        self._core_turn = threading.Semaphore(0)
        self._work_left = 0
        self._is_cancelled = False
        self._result: Result | None = None
        self._error: Exception | None = None
        threading.Thread(target=self._run, args=(prepare, compute), daemon=True).start()

    def advance(self, work: int, max_wait: float) -> Result | None:
        """Give the task a turn, once it is prepared. Return its result or raise its error."""
        if not self._is_prepared.wait(max_wait):
            return None
        self._work_left = work
        self._task_turn.release()
        self._core_turn.acquire()
        if self._error:
            raise self._error
        return self._result

    def cancel(self) -> None:
        self._is_cancelled = True
        self._task_turn.release()

    def spend(self, work: int) -> None:
        self._work_left -= work
        if self._work_left <= 0:
            self._core_turn.release()
            self._wait_for_turn()

    def _wait_for_turn(self) -> None:
        self._task_turn.acquire()
        if self._is_cancelled:
            raise CancelledError

    def _run(self, prepare: Callable[[], Inputs], compute: Callable[[Inputs], Result]) -> None:
        running_task.set(self)
        try:
            inputs = prepare()
            self._is_prepared.set()
            self._wait_for_turn()
            self._result = compute(inputs)
        except Exception as error:
            self._error = error
        self._is_prepared.set()
        self._core_turn.release()
