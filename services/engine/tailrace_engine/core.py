"""The engine's loop: schedule, run, record."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tailrace_engine.constraints import ConstraintError, Constraints
from tailrace_engine.messages import Add, Command, Output, Report
from tailrace_engine.plan import Drawn, Runner
from tailrace_engine.scheduler import Scheduler, Step


class Core:
    """With `overlap` 1, a step is launched before the previous one's tokens are read."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner[Any],
        overlap: int = 0,
        constraints: Constraints | None = None,
    ) -> None:
        self.scheduler, self.runner, self._overlap = scheduler, runner, overlap
        self._constraints = constraints or Constraints(lambda _: None, 0)
        self._in_flight: deque[tuple[Step, Callable[[], list[Drawn]]]] = deque()
        self._outputs: list[Output] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight or self._constraints.pending)

    def turn(self, commands: Iterable[Command] = ()) -> Report:
        scheduler, began = self.scheduler, time.perf_counter()
        preemptions = scheduler.num_preemptions
        self._take(commands)
        step = scheduler.schedule()
        if step.owners:
            logits = self.runner.forward(step.plan)
            self._in_flight.append((step, self.runner.sample(step.plan, logits, self._masks(step))))
        self._record(leave=self._overlap if step.owners else 0)

        outputs, self._outputs = self._outputs, []
        for output in outputs if self._constraints.active else ():
            if output.finish or output.error:
                self._constraints.remove(output.id)
        if not scheduler.requests and scheduler.pool.num_used:
            raise AssertionError(f"{scheduler.pool.num_used} KV blocks leaked")
        return Report(
            outputs,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._constraints.pending),
            kv_cache_usage=scheduler.pool.num_used / scheduler.pool.num_blocks,
            started=step.started,
            preemptions=scheduler.num_preemptions - preemptions,
            seconds=time.perf_counter() - began,
        )

    def _take(self, commands: Iterable[Command]) -> None:
        for command in commands:
            if not isinstance(command, Add):
                self.scheduler.remove(command.id)
                self._constraints.remove(command.id)
            elif command.sampling.is_constrained:
                self._constraints.prepare(command)
            else:
                self._outputs += self.scheduler.add(command)
        for add, error in self._constraints.ready(idle=not self.scheduler.requests):
            self._outputs += (
                [Output(add.id, [], None, error=error)] if error else self.scheduler.add(add)
            )

    def _masks(self, step: Step) -> dict[int, bytes]:
        """Made while the device runs the forward pass. They need the previous step's tokens."""
        masks: dict[int, bytes] = {}
        if not (active := self._constraints.active):
            return masks
        for chunk, (request, seat) in zip(step.plan.chunks, step.owners, strict=True):
            if chunk.num_logits and request.id in active:
                self._record(leave=0)
                try:
                    if request.seat is seat:
                        masks[chunk.row] = active[request.id].mask(request.token_ids)
                except ConstraintError as error:
                    self.scheduler.remove(request.id)
                    self._outputs.append(Output(request.id, [], None, error=str(error)))
        return masks

    def _record(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            step, read = self._in_flight.popleft()
            self._outputs += self.scheduler.record(step, read())
