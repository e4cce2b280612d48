"""A smaller model as the drafter, with a runner and a KV pool of its own.

It samples with each request's own options and noise. So wherever the two models nearly agree on the
probabilities, they draw the same token, at any temperature.

It computes nothing until a request is first drafted for, and then catches up over a few steps.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tailrace_engine.kv_cache.manager import KVCacheBlocks, KVCacheManager
from tailrace_engine.messages import Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import (
    BlockTableUpdate,
    Chunk,
    DraftTokens,
    Guess,
    KnownTokens,
    NewRequest,
    Runner,
    StepPlan,
)
from tailrace_engine.scheduler.request import Request
from tailrace_engine.speculation.proposer import common_length


class DraftLimits(NamedTuple):
    max_model_len: int
    vocab_size: int  # the two models may pad one tokenizer's vocabulary differently
    target_vocab_size: int
    # How many tokens are worth catching up on, for each token that a request may still generate.
    lag_per_output: float = math.inf


@dataclass(slots=True)
class Shadow:
    """What the draft model holds of a request."""

    row: int
    blocks: KVCacheBlocks
    num_computed_tokens: int  # none of which is a guess
    num_uploaded_tokens: int
    computed_guesses: list[int] = field(default_factory=list)  # the tokens that follow those


class DraftModel:
    def __init__(self, runner: Runner[Any], config: SchedulerConfig, limits: DraftLimits) -> None:
        self._runner = runner
        self._config = config
        self._limits = limits
        self._is_recurrent = config.blocks_per_state > 0
        self._kv_cache = KVCacheManager(
            num_blocks=config.num_blocks,
            block_size=config.block_size,
            windows=config.windows,
            chunk_size=config.max_num_batched_tokens,
            prefix_caching=config.prefix_caching and not self._is_recurrent,
        )
        self._shadows: dict[Request, Shadow] = {}
        self._free_rows = list(range(config.max_num_seqs))

    def keep_only(self, requests: Collection[Request]) -> None:
        for request in [each for each in self._shadows if each not in requests]:
            self._forget(request)

    def guess(self, drafts: Mapping[Request, list[int]]) -> Mapping[Request, Guess]:
        plan = StepPlan()
        planned = []
        budget = self._config.max_num_batched_tokens
        # One that is far behind gets only what the others leave.
        for request in sorted(drafts, key=self._lag):
            if not budget or len(request.token_ids) + len(drafts[request]) > self._max_known:
                continue
            if drafts[request]:
                chunk = self._plan_next_guess(request, drafts[request], budget, plan)
            else:
                chunk = self._plan_catch_up(request, budget, plan)
            if chunk:
                plan.chunks.append(chunk)
                planned.append(request)
                budget -= chunk.size
        if not plan.chunks and not plan.new_requests:
            return {}

        result = self._runner.sample(plan, self._runner.forward(plan), {})()
        guesses = {}
        for request, chunk, tokens in zip(planned, plan.chunks, result.tokens, strict=True):
            if tokens and tokens[0] < self._limits.target_vocab_size:
                guesses[request] = Guess(tokens[0], math.exp(result.logprobs[chunk.row][0].logprob))
        return guesses

    @property
    def _max_known(self) -> int:
        return self._limits.max_model_len - 1  # a row needs room for the token that is sampled

    def _lag(self, request: Request) -> int:
        shadow = self._shadows.get(request)
        return len(request.token_ids) - (shadow.num_computed_tokens if shadow else 0)

    def _plan_catch_up(self, request: Request, budget: int, plan: StepPlan) -> Chunk | None:
        """Compute the request's tokens, and guess the next one if they all fit the budget."""
        token_ids = request.token_ids
        shadow = self._shadows.get(request) or self._admit(request, plan)
        if shadow is None:
            return None
        new_tokens = token_ids[shadow.num_uploaded_tokens :]
        if not self._can_read(new_tokens):
            return None
        following = token_ids[shadow.num_computed_tokens : -1]
        start = shadow.num_computed_tokens + common_length(shadow.computed_guesses, following)
        end = min(len(token_ids), start + budget)
        is_repeat = shadow.num_computed_tokens == len(token_ids)  # the last step gave it no token
        if is_repeat or not self._allocate(shadow, start, end, plan):
            return None
        if new_tokens:
            plan.known_tokens.append(
                KnownTokens(shadow.row, shadow.num_uploaded_tokens, new_tokens)
            )
        shadow.num_uploaded_tokens = len(token_ids)
        shadow.num_computed_tokens = end
        shadow.computed_guesses = []
        self._kv_cache.cache_full_blocks(shadow.blocks, request.block_hashes, end)
        return Chunk(shadow.row, start, end - start, num_logits=int(end == len(token_ids)))

    def _plan_next_guess(
        self, request: Request, draft: list[int], budget: int, plan: StepPlan
    ) -> Chunk | None:
        shadow = self._shadows[request]
        first = shadow.num_computed_tokens
        end = first + len(draft)
        # A recurrent state stays before the guesses, so each pass computes them all again.
        start = first if self._is_recurrent else end - 1
        if end - start > budget or not self._allocate(shadow, first, end, plan):
            return None
        if self._is_recurrent:
            plan.drafts.append(DraftTokens(shadow.row, start, list(draft)))
        else:
            shadow.computed_guesses = list(draft)
        return Chunk(shadow.row, start, end - start, num_logits=1)

    def _admit(self, request: Request, plan: StepPlan) -> Shadow | None:
        token_ids = request.token_ids
        if not self._free_rows:
            return None
        hit = self._kv_cache.find_hit(request.block_hashes, len(token_ids) - 1)
        num_outputs_left = request.max_len - len(token_ids)
        if len(token_ids) - hit.num_slots > num_outputs_left * self._limits.lag_per_output:
            return None
        if self._kv_cache.blocks_to_admit(hit, len(token_ids)) > self._kv_cache.pool.num_free:
            return None
        if not self._can_read(token_ids):
            return None
        self._kv_cache.claim(hit)
        shadow = Shadow(self._free_rows.pop(), hit, hit.num_slots, len(token_ids))
        self._shadows[request] = shadow
        sampling = draft_sampling(request.sampling, self._limits.vocab_size)
        plan.new_requests.append(
            NewRequest(shadow.row, list(token_ids), request.num_prompt_tokens, sampling)
        )
        return shadow

    def _can_read(self, token_ids: list[int]) -> bool:
        return max(token_ids, default=0) < self._limits.vocab_size

    def _allocate(self, shadow: Shadow, first: int, end: int, plan: StepPlan) -> bool:
        """Make room up to `end`. No position before `first` will be computed again."""
        self._kv_cache.free_behind_windows(shadow.blocks, first)
        if end > self._kv_cache.capacity(shadow.blocks):
            return False
        self._kv_cache.allocate(shadow.blocks, end)
        for entries in shadow.blocks.take_changes():
            plan.block_updates.append(BlockTableUpdate(shadow.row, *entries))
        return True

    def _forget(self, request: Request) -> None:
        shadow = self._shadows.pop(request)
        self._kv_cache.free(shadow.blocks)
        self._free_rows.append(shadow.row)


def draft_sampling(sampling: Sampling, vocab_size: int) -> Sampling:
    """The guess's own log-probability shows how sure of it the draft model is."""
    return replace(
        sampling,
        logprobs=0,
        prompt_logprobs=None,
        adapter=0,
        logit_bias={
            token: bias for token, bias in sampling.logit_bias.items() if token < vocab_size
        },
        stop_token_ids=frozenset(token for token in sampling.stop_token_ids if token < vocab_size),
        allowed_token_ids=tuple(
            token for token in sampling.allowed_token_ids if token < vocab_size
        ),
    )
