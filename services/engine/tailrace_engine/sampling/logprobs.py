"""Log-probabilities."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tailrace_engine.messages import TokenLogprobs
from tailrace_kernels.copies import download
from tailrace_shared.settings import MAX_LOGPROBS

LEAST = -9999.0  # JSON has no infinity


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).nan_to_num_(LEAST, neginf=LEAST)


def score(
    logprobs: Tensor, tokens: Tensor, counts: Sequence[int]
) -> Callable[[], list[TokenLogprobs]]:
    """For each row, its token's score with so many of the likeliest tokens."""
    own = logprobs.gather(1, tokens.long()[:, None])
    # Always as many, because how ties are ordered depends on it.
    top = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]) if any(counts) else 0)
    wait = download(own[:, 0], (logprobs > own).sum(1) + 1, top.indices, top.values)
    return lambda: [
        TokenLogprobs(logprob, rank, ids[:count], values[:count])
        for count, logprob, rank, ids, values in zip(counts, *wait(), strict=True)
    ]
