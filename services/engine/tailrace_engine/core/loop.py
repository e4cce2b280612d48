"""The engine's loop: schedule, run, record."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from tailrace_engine.messages import AddRequest, Command, CoreOutput, StepOutput
from tailrace_engine.scheduler.plan import Runner, SamplerOutput
from tailrace_engine.scheduler.scheduler import Scheduler, Step
from tailrace_engine.structured.constraints import Constraints


def refuse_grammar(_: str) -> NoReturn:
    raise ValueError("this engine cannot use grammars")


class EngineCore:
    """With `overlap` 1, a step is launched before the previous one's tokens are read."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner[Any],
        overlap: int = 0,
        constraints: Constraints | None = None,
    ) -> None:
        self.scheduler, self.runner, self._overlap = scheduler, runner, overlap
        self._constraints = constraints or Constraints(refuse_grammar, 0)
        self._in_flight: deque[tuple[Step, Callable[[], list[SamplerOutput]]]] = deque()
        self._outputs: list[CoreOutput] = []

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.requests or self._in_flight or self._constraints.num_new)

    def step(self, commands: Iterable[Command] = ()) -> StepOutput:
        """Always returns within a step, so a core that only waits for masks is seen to be alive."""
        scheduler, began = self.scheduler, time.perf_counter()
        preemptions = scheduler.num_preemptions
        self._take(commands)
        self._take_ready()
        step = scheduler.schedule()
        if step.owners:
            logits = self.runner.forward(step.plan)
            masks = self._collect_masks(step)
            self._in_flight.append((step, self.runner.sample(step.plan, logits, masks)))
        elif not (self._in_flight or self._outputs):
            self._constraints.wait_for_any()
        self._record(leave=self._overlap if step.owners else 0)

        outputs, self._outputs = self._outputs, []
        if not scheduler.requests and scheduler.pool.num_used:
            raise AssertionError(f"{scheduler.pool.num_used} KV blocks leaked")
        return StepOutput(
            outputs,
            running=len(scheduler.running),
            waiting=len(scheduler.requests) - len(scheduler.running) + self._constraints.num_new,
            kv_cache_usage=scheduler.pool.num_used / scheduler.pool.num_blocks,
            started=step.started,
            preemptions=scheduler.num_preemptions - preemptions,
            seconds=time.perf_counter() - began,
        )

    def _take(self, commands: Iterable[Command]) -> None:
        for command in commands:
            if not isinstance(command, AddRequest):
                self._remove(command.id)
            elif command.sampling.is_constrained:
                self._constraints.add(command)
            else:
                self._emit(self.scheduler.add(command))

    def _take_ready(self) -> None:
        for add, is_new, error in self._constraints.ready():
            if error:
                self._remove(add.id)
                self._emit([CoreOutput(add.id, [], None, error=error)])
            elif is_new:
                self._emit(self.scheduler.add(add))
            else:
                self.scheduler.resume(add.id)

    def _remove(self, request_id: int) -> None:
        self.scheduler.remove(request_id)
        self._constraints.remove(request_id)

    def _collect_masks(self, step: Step) -> dict[int, bytes]:
        """They are made while the forward pass runs. A request whose mask is late sits out."""
        drawing = [
            (request, seat)
            for chunk, (request, seat) in zip(step.plan.chunks, step.owners, strict=True)
            if chunk.num_logits and request.id in self._constraints
        ]
        if not drawing:
            return {}
        self._record(leave=0)  # a mask follows the previous step's token, which may end the request
        requests = {seat.row: request for request, seat in drawing if request.seat is seat}
        self._constraints.wait_for_masks(request.id for request in requests.values())
        masks = {}
        for row, request in requests.items():
            if mask := self._constraints.mask(request.id):
                masks[row] = mask
            else:
                self.scheduler.discard_draw(step, request)
                self.scheduler.pause(request.id)
        return masks

    def _record(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            step, read = self._in_flight.popleft()
            self._emit(self.scheduler.record(step, read()))

    def _emit(self, outputs: list[CoreOutput]) -> None:
        self._outputs += outputs
        for output in outputs:
            if output.finish:
                self._constraints.remove(output.id)
            elif output.tokens and output.id in self._constraints:
                if self._constraints.is_slow(output.id):
                    self.scheduler.pause(output.id)  # its next draw would only be discarded
                self._constraints.extend(output.id, output.tokens)
