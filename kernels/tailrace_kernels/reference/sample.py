"""Draws a token from one row of logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_kernels.ops import SamplingTable

GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment


def draw(logits: Tensor, table: SamplingTable, row: int, position: int) -> Tensor:
    if table.temperature[row] == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / table.temperature[row]).exp().double()
    weights[weights < table.min_p[row]] = 0
    top_k = int(table.top_k[row])
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if table.top_p[row] < 1:
        ranked = weights.sort(descending=True).values
        enough = ranked.cumsum(0) >= table.top_p[row] * ranked.sum()
        weights[weights < ranked[enough][0]] = 0
    # The largest weight / Exp(1) noise is a draw in proportion to the weights.
    return (weights / exponential_noise(int(table.seed[row]), position, len(weights))).argmax()


def exponential_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """Return one Exp(1) draw for each token id. Every back end computes these same numbers."""
    step = GOLDEN * np.array([position + 1], np.uint64)
    key = mix(mix(np.array([seed % 2**64], np.uint64)) + step)
    bits = mix(key + GOLDEN * np.arange(1, vocab_size + 1, dtype=np.uint64))
    return torch.from_numpy(-np.log1p(-((bits >> 12) + 0.5) * 2.0**-52))


def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
