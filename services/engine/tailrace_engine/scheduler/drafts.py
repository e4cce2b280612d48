"""The scheduler's part in speculation: how long a draft may be, and how much of it counts."""

from collections import Counter

from tailrace_engine.scheduler.request import Allocation, Request


class Drafts:
    def __init__(self, block_size: int, *, is_recurrent: bool) -> None:
        self._block_size = block_size
        self._is_recurrent = is_recurrent
        self._counts = Counter[str]()

    def limit(self, request: Request, max_tokens: int) -> int:
        """Return the most tokens that a running request's next draft may have."""
        allocation = request.allocation
        assert allocation
        num_tokens = len(request.token_ids)
        # A draft would delay the first token, and is of no use while a request is computed again.
        is_decoding = num_tokens > request.num_prompt_tokens
        if not is_decoding or request.num_uncomputed_tokens > 1 + max_tokens:
            return 0
        limit = min(max_tokens, request.max_len - 1 - num_tokens)
        if allocation.snapshots:
            # The next step must not carry the state past a block border, where it is saved.
            limit = min(limit, -(num_tokens + 1) % self._block_size)
        return max(0, limit)

    def verify(self, request: Request, allocation: Allocation, sampled: list[int]) -> list[int]:
        """Return the sampled tokens that count, and take back the positions of the others."""
        acceptable = allocation.draft[: allocation.num_acceptable]
        num_accepted = count_accepted(acceptable, sampled, request.sampling.stop_token_ids)
        self._counts["drafts"] += 1
        self._counts["draft_tokens"] += len(allocation.draft)
        self._counts["accepted_tokens"] += num_accepted
        num_kept = 0 if self._is_recurrent else num_accepted
        allocation.num_computed_tokens -= len(allocation.draft) - num_kept
        allocation.draft = []
        return sampled[: num_accepted + 1]

    def take_counts(self) -> dict[str, int]:
        counts = dict(self._counts)
        self._counts.clear()
        return counts


def count_accepted(draft: list[int], sampled: list[int], stop_token_ids: frozenset[int]) -> int:
    """Return how many leading draft tokens the model sampled itself.

    The token that was sampled after those is right as well, because all its inputs were. Sampling
    noise depends only on the position, so speculation changes no token.
    """
    for index, token in enumerate(draft):
        if token != sampled[index] or token in stop_token_ids:
            return index
    return len(draft)
