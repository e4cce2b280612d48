"""Decides how many tokens of which requests each step computes."""

import itertools
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from tailrace_engine.blocks import BlockPool
from tailrace_engine.messages import Add, Output
from tailrace_engine.plan import Admission, Blocks, Chunk, StepPlan, Tokens
from tailrace_engine.request import Request, Seat
from tailrace_engine.waiting import WaitingQueue

HEAD_START = 2**62


@dataclass(frozen=True)
class Limits:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    prefix_caching: bool = True
    chunked_prefill: bool = True


@dataclass(slots=True)
class Step:
    budget: int
    plan: StepPlan = field(default_factory=StepPlan)
    owners: list[tuple[Request, Seat]] = field(default_factory=list)  # of the plan's chunks


class Scheduler:
    """Serves requests in order of urgency. Each must fit the pool on its own."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []  # most urgent first
        self.waiting = WaitingQueue()
        self.num_preemptions = 0
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._arrivals = itertools.count()

    def add(self, add: Add) -> list[Output]:
        """Queue a request, or return its final output if the tokens that it brings end it."""
        urgency = add.priority, next(self._arrivals) - (HEAD_START if add.resumed else 0)
        request = Request(add.id, urgency, add, add.prompt + add.generated)
        if finish := request.finish():
            return [Output(add.id, [], finish, 0)]
        self.requests[add.id] = request
        self.waiting.push(request)
        return []

    def remove(self, request_id: int) -> None:
        if request := self.requests.pop(request_id, None):
            if request.seat:
                self._unseat(request, request.seat)
            else:
                self.waiting.remove(request)

    def schedule(self) -> Step:
        step = Step(self.limits.max_num_batched_tokens)
        rest = deque(self.running)  # not yet in this step, so these alone may be preempted
        admitting = True
        while step.budget:
            newcomer = self.waiting.peek() if admitting else None
            if newcomer and (not rest or newcomer.urgency < rest[0].urgency):
                admitting = self._admit(newcomer, step, rest)
            elif not rest:
                break
            elif not self._advance(rest.popleft(), step, rest):
                admitting = False
        return step

    def record(self, step: Step, results: Tokens) -> list[Output]:
        outputs = []
        for (request, seat), tokens in zip(step.owners, results, strict=True):
            # A request that ended or was preempted after this step's launch has left its seat.
            if not tokens or request.seat is not seat:
                continue
            seat.num_in_flight -= len(tokens)
            request.token_ids += tokens
            self._publish_blocks(request, seat)
            if finish := request.finish():
                self.remove(request.id)
            outputs.append(Output(request.id, tokens, finish, request.num_cached_tokens or 0))
        return outputs

    def _admit(self, request: Request, step: Step, rest: deque[Request]) -> bool:
        """Seat a request if all its known tokens fit, at the cost of lower priorities only."""
        block_size, length = self.limits.block_size, len(request.token_ids)
        # The last token is always computed: its logits are needed.
        cacheable = (length - 1) // block_size if self.limits.prefix_caching else 0
        hit = self.pool.find_prefix(request.block_hashes(cacheable, block_size))
        num_hit = len(hit) * block_size
        if not self.limits.chunked_prefill and length - num_hit > step.budget:
            return False
        needed = -(-length // block_size)
        while not self._free_rows or needed - self.pool.count_used(hit) > self.pool.num_free:
            if not rest or rest[-1].source.priority <= request.source.priority:
                return False
            self._preempt(rest.pop())

        self.waiting.remove(request)
        insort(self.running, request, key=attrgetter("urgency"))
        self.pool.share(hit)
        seat = request.seat = Seat(self._free_rows.pop(), list(hit), num_hit, len(hit))
        if request.num_cached_tokens is None:
            request.num_cached_tokens = min(num_hit, len(request.source.prompt))
        step.plan.admissions.append(
            Admission(
                seat.row,
                list(request.token_ids),
                len(request.source.prompt),
                request.source.sampling,
            )
        )
        step.plan.blocks.append(Blocks(seat.row, 0, hit))
        return self._advance(request, step, rest)

    def _advance(self, request: Request, step: Step, rest: deque[Request]) -> bool:
        """Put a running request's next tokens in the step. False if it lost its seat instead."""
        seat = request.seat
        assert seat
        length = len(request.token_ids) + seat.num_in_flight
        if length >= request.max_len:
            return True
        start = seat.num_computed_tokens
        end = min(length, start + step.budget)
        if missing := -(-end // self.limits.block_size) - len(seat.blocks):
            while missing > self.pool.num_free:
                if not rest:
                    self._preempt(request)
                    return False
                self._preempt(rest.pop())
            blocks = [self.pool.allocate() for _ in range(missing)]
            step.plan.blocks.append(Blocks(seat.row, len(seat.blocks), blocks))
            seat.blocks += blocks

        num_logits = int(end == length)
        step.plan.chunks.append(Chunk(seat.row, start, end - start, num_logits))
        step.owners.append((request, seat))
        step.budget -= end - start
        seat.num_computed_tokens = end
        seat.num_in_flight += num_logits
        self._publish_blocks(request, seat)
        return True

    def _publish_blocks(self, request: Request, seat: Seat) -> None:
        """Cache full blocks as soon as they are scheduled, so that batch-mates can hit them."""
        block_size = self.limits.block_size
        full = min(seat.num_computed_tokens, len(request.token_ids)) // block_size
        if self.limits.prefix_caching and full > seat.num_published_blocks:
            hashes = request.block_hashes(full, block_size)
            for index in range(seat.num_published_blocks, full):
                self.pool.cache(seat.blocks[index], hashes[index])
            seat.num_published_blocks = full

    def _preempt(self, request: Request) -> None:
        assert request.seat
        self._unseat(request, request.seat)
        self.waiting.push(request)
        self.num_preemptions += 1

    def _unseat(self, request: Request, seat: Seat) -> None:
        self.pool.release(seat.blocks)
        self._free_rows.append(seat.row)
        self.running.remove(request)
        request.seat = None
