"""Decides how many tokens of which requests each step computes."""

import itertools
from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from tailrace_engine.kv_cache.block_pool import BlockPool
from tailrace_engine.messages import AddRequest, CoreOutput
from tailrace_engine.scheduler.plan import (
    BlockTableUpdate,
    Chunk,
    DraftTokens,
    NewRequest,
    SamplerOutput,
    StepPlan,
)
from tailrace_engine.scheduler.policy import FairPolicy
from tailrace_engine.scheduler.queue import WaitingQueue
from tailrace_engine.scheduler.request import Allocation, Request
from tailrace_engine.speculation.ngram import NgramProposer

HEAD_START = 2**62
BEHIND_EVERY_PRIORITY = 2**64
PAUSED_STEPS_WITH_A_SEAT = 8  # after these, any request that needs the seat may take it


@dataclass(frozen=True)
class SchedulerConfig:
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
    owners: list[tuple[Request, Allocation]] = field(default_factory=list)  # of the plan's chunks
    started: list[int] = field(default_factory=list)
    discarded: set[int] = field(default_factory=set)  # rows whose drawn token does not count


class Scheduler:
    """Serves requests in order of urgency. Each must fit the pool on its own."""

    def __init__(self, limits: SchedulerConfig, drafter: NgramProposer | None = None) -> None:
        """With a drafter, each step must be recorded before the next is scheduled."""
        self.limits, self._drafter = limits, drafter
        self.pool = BlockPool(limits.num_blocks)
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []  # most urgent first
        self.waiting = WaitingQueue()
        self.num_preemptions = 0
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._arrivals = itertools.count()
        self._turn = 0
        # The turn at which each was paused. One that has no seat is not in `waiting` either.
        self._paused: dict[int, int] = {}

    def add(self, add: AddRequest) -> list[CoreOutput]:
        """Queue a request, or return its final output if the tokens that it brings end it."""
        priority = add.priority + BEHIND_EVERY_PRIORITY * add.is_job
        urgency = priority, next(self._arrivals) - (HEAD_START if add.resumed else 0)
        request = Request(add.id, urgency, add, add.prompt + add.generated)
        if finish := request.finish():
            return [CoreOutput(add.id, [], finish, 0)]
        self.requests[add.id] = request
        self.waiting.push(request)
        return []

    def remove(self, request_id: int) -> None:
        if request := self.requests.pop(request_id, None):
            if request.seat:
                self._unseat(request, request.seat)
            elif request_id not in self._paused:
                self.waiting.remove(request)
            self._paused.pop(request_id, None)

    def pause(self, request_id: int) -> None:
        """Leave a running request out of every step until it is resumed."""
        self._paused[request_id] = self._turn

    def resume(self, request_id: int) -> None:
        """Does nothing to a request that is not paused."""
        if self._paused.pop(request_id, None) is None:
            return
        request = self.requests[request_id]
        if not request.seat:
            # It queues as a new arrival, or slow requests would take every seat that comes free.
            request.urgency = request.urgency[0], next(self._arrivals)
            self.waiting.push(request)

    def discard_draw(self, step: Step, request: Request) -> None:
        """Ignore the token that `step` draws for a request. Its next step draws that one again."""
        seat = request.seat
        assert seat
        assert not seat.draft
        step.discarded.add(seat.row)
        seat.num_computed_tokens -= 1
        seat.num_in_flight -= 1

    def schedule(self) -> Step:
        step = Step(self.limits.max_num_batched_tokens)
        long_ago = self._turn - PAUSED_STEPS_WITH_A_SEAT
        active: list[Request] = []
        idle: list[Request] = []
        for request in self.running:
            is_idle = self._paused.get(request.id, self._turn) <= long_ago
            (idle if is_idle else active).append(request)
        lineup = FairPolicy(active, idle, self.waiting, self._turn)
        self._turn += 1
        for request in lineup:
            if not (self._advance if request.seat else self._admit)(request, step, lineup):
                lineup.close(request)
            if not step.budget:
                break
        return step

    def record(self, step: Step, results: list[SamplerOutput]) -> list[CoreOutput]:
        outputs = []
        for (request, seat), (tokens, scores, prompt_scores) in zip(
            step.owners, results, strict=True
        ):
            if seat.row in step.discarded:
                continue
            # A request that ended or was preempted after this step's launch has left its seat.
            if not (tokens or prompt_scores) or request.seat is not seat:
                continue
            num_scored, request.num_scored = (
                request.num_scored,
                request.num_scored + len(prompt_scores),
            )
            seat.num_in_flight -= bool(tokens)
            if seat.draft:
                tokens = self._verify(request, seat, tokens)
            request.token_ids += tokens
            self._publish_blocks(request, seat)
            if finish := request.finish():
                self.remove(request.id)
            cached, scores = request.num_cached_tokens or 0, scores[: len(tokens)]
            outputs.append(
                CoreOutput(request.id, tokens, finish, cached, scores, prompt_scores, num_scored)
            )
        return outputs

    def _verify(self, request: Request, seat: Allocation, tokens: list[int]) -> list[int]:
        """A token was drawn as it would have been anyway if the guesses before it were right."""
        assert self._drafter
        draft, seat.draft, right = seat.draft, [], 0
        stops = request.source.sampling.stop_token_ids
        while right < len(draft) and tokens[right] == draft[right] and draft[right] not in stops:
            right += 1
        seat.num_computed_tokens -= len(draft) - right
        self._drafter.learn(request, right)
        return tokens[: right + 1]

    def _admit(self, request: Request, step: Step, lineup: FairPolicy) -> bool:
        """Seat a request if all its known tokens fit, at the cost of weaker claims only."""
        block_size, length = self.limits.block_size, len(request.token_ids)
        # Positions whose logits are needed are always computed.
        reusable = request.unscored.start if request.unscored else length - 1
        cacheable = reusable // block_size if self.limits.prefix_caching else 0
        hit = self.pool.find_prefix(request.block_hashes(cacheable, block_size))
        num_hit = len(hit) * block_size
        if not self.limits.chunked_prefill and length - num_hit > step.budget:
            return False
        needed = -(-length // block_size)
        while not self._free_rows or needed - self.pool.count_used(hit) > self.pool.num_free:
            if not (victim := lineup.victim(request)):
                return False
            self._preempt(victim)

        self.waiting.remove(request)
        insort(self.running, request, key=attrgetter("urgency"))
        lineup.seated(request)
        self.pool.share(hit)
        seat = request.seat = Allocation(self._free_rows.pop(), list(hit), num_hit, len(hit))
        if request.num_cached_tokens is None:
            step.started.append(request.id)
            request.num_cached_tokens = min(num_hit, len(request.source.prompt))
        step.plan.new_requests.append(
            NewRequest(
                seat.row,
                list(request.token_ids),
                len(request.source.prompt),
                request.source.sampling,
            )
        )
        step.plan.blocks.append(BlockTableUpdate(seat.row, 0, hit))
        return self._advance(request, step, lineup)

    def _advance(self, request: Request, step: Step, lineup: FairPolicy) -> bool:
        """Put a running request's next tokens in the step. False if it lost its seat instead."""
        seat = request.seat
        assert seat
        if request.id in self._paused:
            return True
        length, start = len(request.token_ids) + seat.num_in_flight, seat.num_computed_tokens
        # The last token of all is never computed: nothing follows it.
        end = min(length, request.max_len - 1, start + step.budget)
        if end <= start:
            return True
        while self._missing_blocks(seat, end) > self.pool.num_free:
            self._preempt(victim := lineup.victim(request) or request)
            if victim is request:
                return False

        draws = end == length
        if draws and self._drafter and end - start == 1:
            capacity = (len(seat.blocks) + self.pool.num_free) * self.limits.block_size
            spare = step.budget - len(self.running)
            room = min(spare, capacity - end, request.max_len - 1 - end)
            batch_size = len(self.requests) - len(self._paused)
            if draft := self._drafter.propose(request, room, batch_size):
                step.plan.drafts.append(DraftTokens(seat.row, end, draft))
                seat.draft, end = draft, end + len(draft)
        if (missing := self._missing_blocks(seat, end)) > 0:
            blocks = [self.pool.allocate() for _ in range(missing)]
            step.plan.blocks.append(BlockTableUpdate(seat.row, len(seat.blocks), blocks))
            seat.blocks += blocks
        if (unscored := request.unscored) and end > unscored.start:
            step.plan.scored[seat.row] = range(max(start, unscored.start), min(end, unscored.stop))

        step.plan.chunks.append(Chunk(seat.row, start, end - start, draws + len(seat.draft)))
        step.owners.append((request, seat))
        step.budget -= end - start
        seat.num_computed_tokens = end
        seat.num_in_flight += draws
        self._publish_blocks(request, seat)
        return True

    def _missing_blocks(self, seat: Allocation, tokens: int) -> int:
        return -(-tokens // self.limits.block_size) - len(seat.blocks)

    def _publish_blocks(self, request: Request, seat: Allocation) -> None:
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
        if request.id not in self._paused:
            self.waiting.push(request)
        self.num_preemptions += 1

    def _unseat(self, request: Request, seat: Allocation) -> None:
        self.pool.release(seat.blocks)
        self._free_rows.append(seat.row)
        self.running.remove(request)
        request.seat = None
