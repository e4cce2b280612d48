"""The log-probabilities that a request may ask for beside its tokens."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tailrace_engine.messages import TokenLogprobs
from tailrace_kernels.copies import download
from tailrace_shared.settings import MAX_LOGPROBS

MIN_LOGPROB = -9999.0  # JSON has no infinity

PendingLogprobs = Callable[[], list[TokenLogprobs]]  # waits for the device


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).nan_to_num_(MIN_LOGPROB, neginf=MIN_LOGPROB)


def gather_logprobs(logprobs: Tensor, tokens: Tensor, top_counts: Sequence[int]) -> PendingLogprobs:
    """For each row, take its token's log-probability and rank, and so many of the likeliest."""
    chosen = logprobs.gather(1, tokens.long()[:, None])
    ranks = (logprobs > chosen).sum(1) + 1
    # The order of ties depends on k, so k must not depend on what other requests ask for.
    top = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]) if any(top_counts) else 0)
    wait = download(chosen[:, 0], ranks, top.indices, top.values)
    return lambda: [
        TokenLogprobs(logprob, rank, top_ids[:count], top_logprobs[:count])
        for count, logprob, rank, top_ids, top_logprobs in zip(top_counts, *wait(), strict=True)
    ]
