"""A request as the scheduler sees it: tokens known and tokens computed."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256

from tailrace_engine.messages import AddRequest, FinishReason


@dataclass(slots=True, eq=False)
class Allocation:
    """What a request holds from its admission until it ends or is preempted."""

    row: int
    blocks: list[int]
    num_computed_tokens: int
    num_published_blocks: int
    num_in_flight: int = 0  # tokens drawn on the device that the host has not read yet
    draft: list[int] = field(default_factory=list)


@dataclass(slots=True, weakref_slot=True, eq=False)
class Request:
    id: int
    urgency: tuple[int, int]  # within its tenant: priority, then arrival; lower is sooner
    source: AddRequest
    token_ids: list[int]
    seat: Allocation | None = None
    num_cached_tokens: int | None = None  # at its first admission
    num_scored: int = 0  # of the prompt's tokens after the first
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def max_len(self) -> int:
        return len(self.source.prompt) + self.source.sampling.max_tokens

    @property
    def is_constrained(self) -> bool:
        return self.source.sampling.is_constrained

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        source = self.source
        wanted = source.sampling.prompt_logprobs is not None and not source.generated
        return range(self.num_scored, len(source.prompt) - 1 if wanted else 0)

    def finish(self) -> FinishReason | None:
        has_output = len(self.token_ids) > len(self.source.prompt)
        if has_output and self.token_ids[-1] in self.source.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self.max_len and not self.unscored else None

    def block_hashes(self, count: int, block_size: int) -> list[bytes]:
        """The hashes of the first `count` full blocks. Each covers everything before it."""
        hashes = self._hashes
        for index in range(len(hashes), count):
            # The tags keep a chosen namespace from passing for a block.
            parent = (
                hashes[-1] if hashes else sha256(b"N" + self.source.namespace.encode()).digest()
            )
            tokens = array("i", self.token_ids[index * block_size : (index + 1) * block_size])
            hashes.append(sha256(b"B" + parent + tokens.tobytes()).digest())
        return hashes[:count]
