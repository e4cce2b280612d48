"""The engine's loop: schedule, run, record."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tailrace_engine.messages import Add, Command, Output, Report
from tailrace_engine.plan import Runner, Tokens
from tailrace_engine.scheduler import Scheduler, Step


class Core:
    """With `overlap` 1, a step is launched before the previous one's tokens are read."""

    def __init__(self, scheduler: Scheduler, runner: Runner[Any], overlap: int = 0) -> None:
        self.scheduler, self.runner, self._overlap = scheduler, runner, overlap
        self._in_flight: deque[tuple[Step, Callable[[], Tokens]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight)

    def turn(self, commands: Iterable[Command] = ()) -> Report:
        scheduler = self.scheduler
        outputs: list[Output] = []
        for command in commands:
            if isinstance(command, Add):
                outputs += scheduler.add(command)
            else:
                scheduler.remove(command.id)

        step = scheduler.schedule()
        if step.owners:
            logits = self.runner.forward(step.plan)
            self._in_flight.append((step, self.runner.sample(step.plan, logits)))
        if len(self._in_flight) > (self._overlap if step.owners else 0):
            done, read_tokens = self._in_flight.popleft()
            outputs += scheduler.record(done, read_tokens())

        if not scheduler.requests and scheduler.pool.num_used:
            raise AssertionError(f"{scheduler.pool.num_used} KV blocks leaked")
        usage = scheduler.pool.num_used / scheduler.pool.num_blocks
        return Report(outputs, len(scheduler.running), len(scheduler.waiting), usage)
