"""Decides how many tokens of which requests each step computes.

There is no prefill or decode phase. A request has tokens that are known and tokens that are
computed, and a step lets the second catch up with the first. When they meet, a token is sampled.

The caller must see to three things:

- A request of the longest length fits the pool alone. It would wait for ever otherwise.
- Steps are run and recorded in the order in which they were scheduled.
- A step with drafts is alone in flight. Other steps may overlap.

In return every request ends, however small the pool. A preempted request keeps each token that was
sampled for it, and an admitted one is preempted only for a better claim or for a new token.

A recurrent state always stands at a request's `num_computed_tokens`, and cannot be rewound. So
drafts never change it, and those that are accepted are computed again in the next step.
"""

import itertools
import math
from bisect import insort
from collections.abc import Mapping
from operator import attrgetter

from tailrace_engine.kv_cache.manager import KVCacheBlocks, KVCacheManager
from tailrace_engine.kv_store.connector import KVConnector
from tailrace_engine.kv_store.fetch import Store
from tailrace_engine.messages import AddRequest, CoreOutput
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.drafts import Drafts
from tailrace_engine.scheduler.image_queue import ImageQueue
from tailrace_engine.scheduler.image_spans import ImageSpans, grids_of
from tailrace_engine.scheduler.plan import (
    BlockTableUpdate,
    Chunk,
    DraftTokens,
    Encoder,
    NewRequest,
    SamplerOutput,
)
from tailrace_engine.scheduler.policy import FairPolicy
from tailrace_engine.scheduler.queue import WaitingQueue
from tailrace_engine.scheduler.request import Allocation, Request
from tailrace_engine.scheduler.step import Step

LONG_PAUSE_STEPS = 8  # a request that has been paused this long is preempted for any other
TOWER_SHARE = 0.25  # of a step's budget; the vision tower gets it even if tokens use it all


class Scheduler:
    def __init__(self, config: SchedulerConfig, encoder: Encoder | None = None) -> None:
        """It needs an `encoder` if the config has `images`."""
        self.config = config
        self.kv_cache = KVCacheManager(
            num_blocks=config.num_blocks,
            block_size=config.block_size,
            windows=config.windows,
            chunk_size=config.max_step_tokens,
            prefix_caching=config.prefix_caching,
            blocks_per_state=config.blocks_per_state,
        )
        self.requests: dict[int, Request] = {}
        self.running: list[Request] = []  # most urgent first
        self.waiting = WaitingQueue()  # a paused or a parked request is never in it
        self.num_preemptions = 0
        self.connector: KVConnector | None = None
        self._snapshots = self.kv_cache.snapshots
        self._is_recurrent = config.blocks_per_state > 0
        self.drafts = Drafts(config.block_size, is_recurrent=self._is_recurrent)
        self.images = ImageQueue(encoder, caches=config.prefix_caching) if encoder else None
        self._spans = ImageSpans(config.images, config.windows)
        self._free_rows = list(reversed(range(config.max_num_seqs)))
        self._arrivals = itertools.count()
        self._step_number = 0
        self._paused_since: dict[int, int] = {}  # step numbers, by request id

    @property
    def batch_size(self) -> int:
        """The requests that would run if there were room."""
        num_parked = self.images.num_parked if self.images else 0
        return len(self.requests) - len(self._paused_since) - num_parked

    def connect(self, store: Store, seconds_per_token: float) -> None:
        """Put a store behind the prefix cache. Call it before the first request."""
        self.connector = KVConnector(store, self.kv_cache, seconds_per_token)
        self.kv_cache.on_cached = self.connector.offer

    def add(self, add: AddRequest) -> list[CoreOutput]:
        """Queue a request, or return its final output if the tokens that it brings end it."""
        problem = self._spans.problem(add.images) if add.images else None
        if problem:
            return [CoreOutput(add.id, [], None, error=problem)]
        request = Request(add, arrival=next(self._arrivals), block_size=self.config.block_size)
        finish_reason = request.finish_reason()
        if finish_reason:
            return [CoreOutput(add.id, [], finish_reason)]
        self.requests[add.id] = request
        self.waiting.push(request)
        return []

    def remove(self, request_id: int) -> None:
        """Forget a request, if it is still here. Steps in flight will give no output for it."""
        request = self.requests.pop(request_id, None)
        if request is None:
            return
        is_parked = self.images and self.images.is_parked(request)
        if request.allocation:
            self._free(request, request.allocation)
        elif not is_parked and request_id not in self._paused_since:
            self.waiting.remove(request)
        if self.images:
            self.images.release(request)
        self._paused_since.pop(request_id, None)
        if self.connector:
            self.connector.forget(request_id)

    def pause(self, request_id: int) -> None:
        """Leave a request out of every step until it is resumed."""
        request = self.requests[request_id]
        if not request.allocation and request_id not in self._paused_since:
            self.waiting.remove(request)
        if request.allocation:
            request.allocation.decodes_until = 0
        self._paused_since[request_id] = self._step_number

    def resume(self, request_id: int) -> None:
        """Undo `pause`. This does nothing to a request that is not paused."""
        if self._paused_since.pop(request_id, None) is None:
            return
        request = self.requests[request_id]
        if not request.allocation:
            # It queues as a new arrival, or slow requests would take every row that comes free.
            request.urgency = request.urgency._replace(is_new=True, arrival=next(self._arrivals))
            self.waiting.push(request)

    def discard_sample(self, step: Step, request: Request) -> None:
        """Ignore the token that the newest step samples for a request. It is sampled again."""
        allocation = request.allocation
        assert allocation
        assert not allocation.draft
        step.discarded_rows.add(allocation.row)
        if self._is_recurrent:
            self._preempt(request)  # it can go back only to a snapshot
        else:
            allocation.num_computed_tokens -= 1
            allocation.num_unread_tokens -= 1

    def draft_limits(self, max_tokens: int) -> dict[Request, int]:
        """For each running request, return the most tokens that its next draft may have."""
        return {
            request: 0
            if request.id in self._paused_since
            else self.drafts.limit(request, max_tokens)
            for request in self.running
        }

    def schedule(self, drafts: Mapping[Request, list[int]] | None = None) -> Step:
        """Plan the next step. Unless it is empty, it must be run and recorded."""
        step = Step(self.config.max_num_batched_tokens, drafts or {})
        for request in step.drafts:
            assert request.allocation
            request.allocation.decodes_until = 0
        policy = self._make_policy()
        self._step_number += 1
        self._save_snapshots()
        if self.connector:
            step.saved_keys = self.connector.plan_saves(self._max_saved_blocks())
        for request in policy:
            allocation = request.allocation
            if allocation is None:
                has_room = self._admit(request, step, policy)
            elif allocation.num_computed_tokens < allocation.decodes_until:
                # Most requests of most steps come this way, so it does no more than it must.
                step.add_decode(request, allocation)
                has_room = True
            else:
                has_room = self._advance(request, step, policy)
            if not has_room:
                policy.on_no_room(request)
            if step.budget <= 0:
                break
        step.plan.copies = self.kv_cache.take_copies()
        return step

    def encode_images(self, step: Step) -> list[CoreOutput]:
        """Give the vision tower what the step has left of its budget. Return any failures."""
        if not (self.images and self.images.num_parked):
            return []
        least = math.ceil(TOWER_SHARE * self.config.max_num_batched_tokens)
        failures = []
        for request, error in self.images.advance(max(step.budget, least), may_wait=step.is_empty):
            self.waiting.push(request)
            if error:
                self.remove(request.id)
                failures.append(CoreOutput(request.id, [], None, error=error))
        return failures

    def record(self, step: Step, result: SamplerOutput) -> list[CoreOutput]:
        """Append a step's tokens to their requests, and free the requests that they end."""
        if self.connector:
            self.connector.record_saves(step.saved_keys, result.saved)
        outputs = []
        block_size = self.config.block_size
        for (request, allocation), tokens in zip(step.requests, result.tokens, strict=True):
            request.num_steps_in_flight -= 1
            if request.id not in self.requests or allocation.row in step.discarded_rows:
                continue
            length = len(request.token_ids) + 1
            # Most results are one plain token, which ends nothing and lets no block be cached.
            if (
                len(tokens) == 1
                and not request.has_logprobs
                and length < request.max_len
                and length % block_size > 1
                and tokens[0] not in request.sampling.stop_token_ids
            ):
                allocation.num_unread_tokens -= 1
                request.token_ids += tokens
                outputs.append(CoreOutput(request.id, tokens, None, request.num_cached_tokens or 0))
            elif tokens or result.prompt_logprobs.get(allocation.row):
                outputs.append(self._record_result(request, allocation, tokens, result))
        return outputs

    def _make_policy(self) -> FairPolicy:
        if not self._paused_since:
            return FairPolicy(self.running, [], self.waiting, self._step_number)
        active = []
        long_paused = []
        for request in self.running:
            paused_since = self._paused_since.get(request.id, self._step_number)
            if self._step_number - paused_since >= LONG_PAUSE_STEPS:
                long_paused.append(request)
            else:
                active.append(request)
        return FairPolicy(active, long_paused, self.waiting, self._step_number)

    def _max_saved_blocks(self) -> int:
        """A step can fill this many blocks and snapshots, so saving keeps up with computing."""
        config = self.config
        num_blocks = config.max_step_tokens // config.block_size + config.max_num_seqs
        return num_blocks * len(config.windows) + config.blocks_per_state

    def _save_snapshots(self) -> None:
        if not self._snapshots:
            return
        for request in self.running:
            allocation = request.allocation
            assert allocation
            assert allocation.snapshots
            self._snapshots.save(
                allocation.row, allocation.snapshots, allocation.num_computed_tokens
            )

    def _admit(self, request: Request, step: Step, policy: FairPolicy) -> bool:
        """Start a waiting request if its tokens fit, preempting only less urgent ones."""
        if request.num_steps_in_flight:
            return False  # it was just preempted, and a token may still be added to it
        num_tokens = len(request.token_ids)
        # The cache holds no logits, so a hit must end before the first position that needs them.
        pending = request.pending_prompt_logprobs
        max_hit = pending.start if pending else num_tokens - 1
        hit = self._find_hit(request, max_hit)
        if not self.config.chunked_prefill and num_tokens - hit.num_slots > step.budget:
            return False
        if self._awaits_snapshot(request, hit, step):
            return False
        if not self._make_room_to_admit(request, hit, policy):
            return False
        if self.connector:
            lookup = request.id, request.block_hashes, hit.num_slots, max_hit
            if not self.connector.is_fetched(*lookup):
                return False
            if self.connector.load(*lookup):
                hit = self._find_hit(request, max_hit)
        if self.images and request.images and not self.images.hold_or_park(request, hit.num_slots):
            self.waiting.remove(request)
            return True
        self._start(request, hit, step)
        policy.on_admitted(request)
        return self._advance(request, step, policy)

    def _find_hit(self, request: Request, max_hit: int) -> KVCacheBlocks:
        hit = self.kv_cache.find_hit(request.block_hashes, max_hit)
        if request.images:
            allowed = self._spans.max_hit(request.images, hit.num_slots)
            if allowed < hit.num_slots:
                return self._find_hit(request, allowed)
        return hit

    def _make_room_to_admit(self, request: Request, hit: KVCacheBlocks, policy: FairPolicy) -> bool:
        while not self._has_room_to_admit(hit, len(request.token_ids)):
            victim = policy.pick_preemption_victim(request)
            if victim is None:
                return False
            self._preempt(victim)
        return True

    def _start(self, request: Request, hit: KVCacheBlocks, step: Step) -> None:
        self.waiting.remove(request)
        insort(self.running, request, key=attrgetter("urgency"))
        self.kv_cache.claim(hit)
        row = self._free_rows.pop()
        request.allocation = Allocation(row, hit, num_computed_tokens=hit.num_slots)
        if self._snapshots:
            request.allocation.snapshots = self._snapshots.start(
                row,
                request.block_hashes,
                hit=hit.num_slots,
                branch_point=hit.branch_point,
                num_prompt_tokens=request.num_prompt_tokens,
                num_tokens=len(request.token_ids),
                images_end=request.images_end,
            )
        if request.num_cached_tokens is None:
            step.started.append(request.id)
            request.num_cached_tokens = min(hit.num_slots, request.num_prompt_tokens)
        token_ids = list(request.token_ids)
        grids = list(grids_of(request.images))
        step.plan.new_requests.append(
            NewRequest(row, token_ids, request.num_prompt_tokens, request.sampling, grids)
        )

    def _awaits_snapshot(self, request: Request, hit: KVCacheBlocks, step: Step) -> bool:
        """Whether a request in this step is computing the state that would make the hit longer."""
        if not self._snapshots or hit.branch_point == hit.num_slots:
            return False
        return self._snapshots.key(request.block_hashes, hit.branch_point) in step.coming_snapshots

    def _has_room_to_admit(self, hit: KVCacheBlocks, num_tokens: int) -> bool:
        if not self._free_rows:
            return False
        num_left = self.kv_cache.pool.num_free - self.kv_cache.blocks_to_admit(hit, num_tokens)
        # Without this reserve, long prompts could keep preempting each other half-way through.
        return num_left >= 0 and num_left >= self._blocks_owed_to_running()

    def _blocks_owed_to_running(self) -> int:
        total = 0
        for request in self.running:
            assert request.allocation
            blocks = request.allocation.blocks
            num_tokens = min(len(request.token_ids), request.max_len - 1)
            if num_tokens > blocks.num_slots:
                total += self.kv_cache.blocks_to_grow(blocks, num_tokens)
        return total

    def _advance(self, request: Request, step: Step, policy: FairPolicy) -> bool:
        """Put a running request's next tokens in the step. Return False if it was preempted."""
        allocation = request.allocation
        assert allocation
        num_tokens = len(request.token_ids) + allocation.num_unread_tokens
        start = allocation.num_computed_tokens
        # A request's very last token is never computed, because nothing is sampled after it.
        end = min(num_tokens, request.max_len - 1, start + step.budget)
        if end <= start or request.id in self._paused_since:
            return True
        if allocation.snapshots:
            end = allocation.snapshots.chunk_end(start, end)
        if end < request.images_end:
            end = self._spans.chunk_end(request.images, end)

        self.kv_cache.free_behind_windows(allocation.blocks, start)
        while end > self.kv_cache.capacity(allocation.blocks):
            victim = policy.pick_preemption_victim(request) or request
            self._preempt(victim)
            if victim is request:
                return False

        num_logits = 0
        if end == num_tokens:
            if request in step.drafts:
                self._add_draft(request, allocation, step)
            num_logits = 1 + len(allocation.draft)
            end += len(allocation.draft)
        chunk = Chunk(allocation.row, start, size=end - start, num_logits=num_logits)
        self._add_chunk(request, allocation, step, chunk)
        return True

    def _add_draft(self, request: Request, allocation: Allocation, step: Step) -> None:
        """A draft uses only what is spare: it takes no other request's token or block."""
        num_tokens = len(request.token_ids)
        max_tokens = min(
            step.budget - request.num_uncomputed_tokens - (len(self.running) - 1),
            self.kv_cache.capacity(allocation.blocks) - num_tokens,
        )
        allocation.draft = step.drafts[request][: max(0, max_tokens)]
        allocation.num_acceptable = len(allocation.draft)
        if allocation.draft:
            step.plan.drafts.append(DraftTokens(allocation.row, num_tokens, allocation.draft))

    def _add_chunk(
        self, request: Request, allocation: Allocation, step: Step, chunk: Chunk
    ) -> None:
        end = chunk.start + chunk.size
        self.kv_cache.allocate(allocation.blocks, end)
        for entries in allocation.blocks.take_changes():
            step.plan.block_updates.append(BlockTableUpdate(chunk.row, *entries))
        pending = request.pending_prompt_logprobs
        if pending and end > pending.start:
            positions = range(max(chunk.start, pending.start), min(end, pending.stop))
            step.plan.prompt_logprobs[chunk.row] = positions
        if self.images and request.images:
            step.plan.image_features += self.images.features_in(request, chunk)
            if end >= request.images_end:
                self.images.release(request)
        step.add(request, allocation, chunk)
        self._cache_full_blocks(request, allocation)

        only_decodes_follow = chunk.num_logits and not allocation.draft and not pending
        if self._snapshots and allocation.snapshots:
            for stop in allocation.snapshots.stops:
                if stop >= end:
                    step.coming_snapshots.add(self._snapshots.key(request.block_hashes, stop))
                    only_decodes_follow = False
        if only_decodes_follow:
            steady_until = self.kv_cache.steady_until(allocation.blocks)
            allocation.decodes_until = min(steady_until, request.max_len - 1)

    def _record_result(
        self, request: Request, allocation: Allocation, tokens: list[int], result: SamplerOutput
    ) -> CoreOutput:
        prompt_logprobs = result.prompt_logprobs.get(allocation.row, ())
        if tokens:
            allocation.num_unread_tokens -= 1
        if allocation.draft:
            tokens = self.drafts.verify(request, allocation, tokens)
        request.token_ids += tokens
        pending = request.pending_prompt_logprobs
        request.pending_prompt_logprobs = pending[len(prompt_logprobs) :]
        if request.allocation is allocation:  # it was not preempted while the step ran
            self._cache_full_blocks(request, allocation)
        finish_reason = request.finish_reason()
        if finish_reason:
            self.remove(request.id)
        return CoreOutput(
            request.id,
            tokens,
            finish_reason,
            num_cached_tokens=request.num_cached_tokens or 0,
            logprobs=result.logprobs.get(allocation.row, ())[: len(tokens)],
            prompt_logprobs=prompt_logprobs,
            prompt_logprobs_start=pending.start,
        )

    def _cache_full_blocks(self, request: Request, allocation: Allocation) -> None:
        # Drafts and unread tokens are computed before they are known.
        num_final = min(allocation.num_computed_tokens, len(request.token_ids))
        self.kv_cache.cache_full_blocks(allocation.blocks, request.block_hashes, num_final)

    def _preempt(self, request: Request) -> None:
        assert request.allocation
        self._free(request, request.allocation)
        if request.id not in self._paused_since:
            self.waiting.push(request)
        self.num_preemptions += 1

    def _free(self, request: Request, allocation: Allocation) -> None:
        if self._snapshots and allocation.snapshots:
            self._snapshots.finish(allocation.snapshots)
        self.kv_cache.free(allocation.blocks)
        self._free_rows.append(allocation.row)
        self.running.remove(request)
        request.allocation = None
