"""A step, while the scheduler builds it and until its result is recorded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tailrace_engine.kv_cache.prefixes import Key
from tailrace_engine.scheduler.plan import Chunk, StepPlan
from tailrace_engine.scheduler.request import Allocation, Request

# The request may have lost the allocation by the time that the step is recorded.
ScheduledRequest = tuple[Request, Allocation]


@dataclass(slots=True)
class Step:
    """A plan for the runner, and what the scheduler needs to record its result."""

    budget: int  # the tokens that may still be added; an image may take it below zero
    drafts: Mapping[Request, list[int]] = field(default_factory=dict)  # as they were proposed
    plan: StepPlan = field(default_factory=StepPlan)
    requests: list[ScheduledRequest] = field(default_factory=list)  # one for each chunk
    started: list[int] = field(default_factory=list)  # requests admitted for the first time
    discarded_rows: set[int] = field(default_factory=set)
    coming_snapshots: set[Key] = field(default_factory=set)  # that its requests are on the way to
    saved_keys: list[Key] = field(default_factory=list)  # of the blocks that its plan saves

    @property
    def is_empty(self) -> bool:
        return not (self.requests or self.plan.copies)

    def add(self, request: Request, allocation: Allocation, chunk: Chunk) -> None:
        self.plan.chunks.append(chunk)
        self.requests.append((request, allocation))
        self.budget -= chunk.size
        request.num_steps_in_flight += 1
        allocation.num_computed_tokens += chunk.size
        if chunk.num_logits:
            allocation.num_unread_tokens += 1

    def add_decode(self, request: Request, allocation: Allocation) -> None:
        """This is a quicker `add`, for one token. It skips the named tuple's Python constructor."""
        fields = allocation.row, allocation.num_computed_tokens, 1, 1
        self.plan.chunks.append(tuple.__new__(Chunk, fields))
        self.requests.append((request, allocation))
        self.budget -= 1
        request.num_steps_in_flight += 1
        allocation.num_computed_tokens += 1
        allocation.num_unread_tokens += 1
