"""The engine's loop: schedule, run, record."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

from tailrace_engine.messages import (
    AbortRequest,
    AdapterResult,
    Command,
    CoreOutput,
    Drain,
    SetAdapter,
    StepOutput,
)
from tailrace_engine.scheduler.plan import Masks, Runner, SamplerOutput
from tailrace_engine.scheduler.request import Request
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_engine.scheduler.step import Step
from tailrace_engine.speculation.proposer import Proposer
from tailrace_engine.structured.constraints import Constraints
from tailrace_shared.errors import StartupError


class StepInFlight(NamedTuple):
    step: Step
    wait_for_results: Callable[[], SamplerOutput]


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner[Any],
        overlap: int = 0,
        constraints: Constraints | None = None,
        proposer: Proposer | None = None,
    ) -> None:
        """With `overlap` 1, each step is launched before the previous one's tokens are read."""
        self.scheduler = scheduler
        self.runner = runner
        self._overlap = overlap
        self._constraints = constraints or Constraints(refuse_grammar, vocab_size=0)
        self._proposer = proposer
        self._in_flight: deque[StepInFlight] = deque()
        self._outputs: list[CoreOutput] = []
        self._adapter_results: list[AdapterResult] = []
        self._is_drained = False

    @property
    def busy(self) -> bool:
        if self.scheduler.connector and self.scheduler.connector.has_unsaved:
            return True
        return bool(self.scheduler.requests or self._in_flight or self._constraints.num_new)

    def step(self, commands: Iterable[Command] = ()) -> StepOutput:
        """It returns even if no request can run, which shows the worker that the core is alive."""
        began = time.perf_counter()
        preemptions_before = self.scheduler.num_preemptions
        self._handle(commands)
        self._take_ready_masks()

        is_speculating = self._is_speculating()
        step = self.scheduler.schedule(self._propose() if is_speculating else None)
        if not step.is_empty:
            self._run(step)
            self._record(keep_in_flight=0 if is_speculating else self._overlap)
        elif self._in_flight or self._outputs:
            self._record(keep_in_flight=0)
        else:
            self._constraints.wait_for_any()
            if self.scheduler.connector:
                self.scheduler.connector.wait_for_fetch()
        if self.scheduler.connector:
            num_tokens = self.scheduler.config.max_num_batched_tokens - step.budget
            self.scheduler.connector.observe_step(num_tokens, time.perf_counter() - began)
        self._emit(self.scheduler.encode_images(step))

        return self._make_output(step, began, preemptions_before)

    def _drain(self) -> None:
        """Drop every request, and return once the store holds all that the pool has for it."""
        for request_id in list(self.scheduler.requests):
            self._remove(request_id)
        connector = self.scheduler.connector
        while connector and (connector.has_unsaved or self._in_flight):
            step = self.scheduler.schedule()
            if not step.is_empty:
                self._run(step)
            self._record(keep_in_flight=0)
            connector.flush()
        if connector:
            connector.flush()
        self._is_drained = True

    def _handle(self, commands: Iterable[Command]) -> None:
        for command in commands:
            if isinstance(command, AbortRequest):
                self._remove(command.id)
            elif isinstance(command, SetAdapter):
                self._set_adapter(command)
            elif isinstance(command, Drain):
                self._drain()
            elif command.sampling.is_constrained:
                self._constraints.add(command)  # the scheduler gets it once it has a mask
            else:
                self._emit(self.scheduler.add(command))

    def _set_adapter(self, command: SetAdapter) -> None:
        self._record(keep_in_flight=0)  # a step in flight reads the weights that are replaced
        problem = ""
        try:
            self.runner.set_adapter(command.number, command.source)
        except StartupError as error:
            problem = str(error)
        self._adapter_results.append(AdapterResult(command.number, problem))

    def _take_ready_masks(self) -> None:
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

    def _is_speculating(self) -> bool:
        if self._proposer is None:
            return False
        return self.scheduler.batch_size <= self._proposer.config.disable_by_batch_size

    def _propose(self) -> dict[Request, list[int]]:
        assert self._proposer
        self._record(keep_in_flight=0)  # a draft follows the previous step's token
        limits = self.scheduler.draft_limits(self._proposer.config.num_speculative_tokens)
        drafts = {each: draft for each, draft in self._proposer.propose(limits).items() if draft}
        constrained = [request for request in drafts if request.id in self._constraints]
        if constrained:
            self._constraints.wait_for_masks(request.id for request in constrained)
        for request in constrained:
            if not self._constraints.look_ahead(request.id, drafts[request]):
                del drafts[request]
        return drafts

    def _run(self, step: Step) -> None:
        logits = self.runner.forward(step.plan)
        masks: Masks = {}
        constrained = [] if self._constraints.is_empty else self._constrained_samplers(step)
        if constrained:
            self._record(keep_in_flight=0)  # a mask depends on the previous step's token
            masks = self._collect_masks(step, constrained)
        self._in_flight.append(StepInFlight(step, self.runner.sample(step.plan, logits, masks)))

    def _constrained_samplers(self, step: Step) -> list[int]:
        return [
            request.id
            for chunk, (request, _) in zip(step.plan.chunks, step.requests, strict=True)
            if chunk.num_logits and request.id in self._constraints
        ]

    def _collect_masks(self, step: Step, request_ids: list[int]) -> Masks:
        """Masks are made during the forward pass. A request whose mask is late is paused."""
        # The previous step's token may have ended some of them.
        request_ids = [each for each in request_ids if each in self._constraints]
        self._constraints.wait_for_masks(request_ids)
        masks = {}
        for request_id in request_ids:
            request = self.scheduler.requests[request_id]
            assert request.allocation
            own_masks = self._constraints.masks(request_id)
            if own_masks:
                masks[request.allocation.row] = own_masks
                request.allocation.num_acceptable = len(own_masks) - 1
            else:
                self.scheduler.discard_sample(step, request)
                self.scheduler.pause(request_id)
        return masks

    def _record(self, *, keep_in_flight: int) -> None:
        while len(self._in_flight) > keep_in_flight:
            step, wait_for_results = self._in_flight.popleft()
            self._emit(self.scheduler.record(step, wait_for_results()))

    def _emit(self, outputs: list[CoreOutput]) -> None:
        self._outputs += outputs
        if self._constraints.is_empty:
            return
        for output in outputs:
            if output.finish_reason or output.error:
                self._constraints.remove(output.id)
            elif output.tokens and output.id in self._constraints:
                if self._constraints.is_slow(output.id):
                    self.scheduler.pause(output.id)  # its next sample would only be discarded
                self._constraints.extend(output.id, output.tokens)

    def _make_output(self, step: Step, began: float, preemptions_before: int) -> StepOutput:
        scheduler = self.scheduler
        pool = scheduler.kv_cache.pool
        if not scheduler.requests and pool.num_used:
            raise AssertionError(f"{pool.num_used} KV blocks leaked")
        outputs = self._outputs
        self._outputs = []
        adapter_results = self._adapter_results
        self._adapter_results = []
        seconds = time.perf_counter() - began
        counts = scheduler.drafts.take_counts()
        if scheduler.connector:
            counts |= scheduler.connector.take_counts()
        if scheduler.images:
            counts |= scheduler.images.take_counts()
        return StepOutput(
            outputs,
            running=len(scheduler.running),
            waiting=len(scheduler.requests) - len(scheduler.running) + self._constraints.num_new,
            kv_cache_usage=pool.num_used / pool.num_blocks,
            started=step.started,
            preemptions=scheduler.num_preemptions - preemptions_before,
            seconds=seconds,
            adapter_results=adapter_results,
            counts=counts,
            is_drained=self._is_drained,
        )


def refuse_grammar(_: str) -> NoReturn:
    raise ValueError("this engine cannot use grammars")
