"""A request as the scheduler sees it: the tokens that are known, and those that are computed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tailrace_engine.kv_cache.block_hashes import BlockHashes
from tailrace_engine.kv_cache.manager import KVCacheBlocks
from tailrace_engine.kv_cache.snapshots import SnapshotPlan
from tailrace_engine.messages import AddRequest, FinishReason


class Urgency(NamedTuple):
    """Orders one tenant's requests. The lowest is served first."""

    is_job: bool
    priority: int
    is_new: bool  # false for a request that has already queued at another core
    arrival: int


@dataclass(slots=True, eq=False)
class Allocation:
    """What a request holds from its admission until it ends or is preempted."""

    row: int  # of the runner's tokens, block tables and recurrent states
    blocks: KVCacheBlocks
    num_computed_tokens: int  # including those of steps that are scheduled but not recorded
    num_unread_tokens: int = 0  # sampled on the device, and not yet recorded
    # Each step before this position is a plain decode: one token, and no change to any block.
    decodes_until: int = 0
    draft: list[int] = field(default_factory=list)  # that the step in flight verifies
    num_acceptable: int = 0  # of the draft's tokens; a grammar may lack masks for the rest
    snapshots: SnapshotPlan | None = None  # of a recurrent model with prefix caching


class Request:
    def __init__(self, add: AddRequest, *, arrival: int, block_size: int) -> None:
        self.id = add.id
        self.tenant = add.tenant
        self.urgency = Urgency(add.is_job, add.priority, is_new=not add.resumed, arrival=arrival)
        self.sampling = add.sampling
        self.token_ids = add.prompt + add.generated
        self.num_prompt_tokens = len(add.prompt)
        self.max_len = len(add.prompt) + add.sampling.max_tokens
        self.namespace = add.namespace
        self.images = add.images
        self.block_hashes = BlockHashes(self.token_ids, add.namespace, block_size, add.images)
        self.allocation: Allocation | None = None  # None unless the request is running
        self.num_cached_tokens: int | None = None  # the prefix hit at its first admission
        self.num_steps_in_flight = 0
        # The positions whose logits are still needed for the prompt's log-probabilities. A request
        # that arrives with output has sent those already.
        wants_logprobs = add.sampling.prompt_logprobs is not None and not add.generated
        self.pending_prompt_logprobs = range(len(add.prompt) - 1 if wants_logprobs else 0)
        self.has_logprobs = wants_logprobs or add.sampling.logprobs is not None

    @property
    def is_job(self) -> bool:
        return self.urgency.is_job

    @property
    def images_end(self) -> int:
        return self.images[-1].stop if self.images else 0

    @property
    def num_uncomputed_tokens(self) -> int:
        assert self.allocation
        return len(self.token_ids) - self.allocation.num_computed_tokens

    def finish_reason(self) -> FinishReason | None:
        length = len(self.token_ids)
        if length > self.num_prompt_tokens and self.token_ids[-1] in self.sampling.stop_token_ids:
            return "stop"
        if length >= self.max_len and not self.pending_prompt_logprobs:
            return "length"
        return None
