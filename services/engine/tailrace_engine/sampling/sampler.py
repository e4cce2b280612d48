"""Runs the logits processors, applies the grammars' masks, and samples."""

from typing import Any

import numpy as np
from torch import Tensor

from tailrace_engine.messages import Sampling
from tailrace_engine.sampling.processors import PROCESSORS, Draws, apply_masks
from tailrace_engine.scheduler.plan import Masks, NewRequest
from tailrace_kernels.copies import upload
from tailrace_kernels.ops import Ops, SamplingTable

GREEDY_BELOW = 1e-5  # a temperature

# The fields of a SamplingTable: the options that the sampling kernel itself applies.
TABLE_ROW = np.dtype(
    [
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("top_k", np.int32),
        ("seed", np.int64),
    ]
)


class Sampler:
    def __init__(self, ops: Ops[Any], tokens: Tensor, vocab_size: int) -> None:
        """`tokens` holds each row's prompt and its output so far."""
        self.sampling: dict[int, Sampling] = {}  # by row
        # By row, for the requests that want log-probabilities: how many of the likeliest tokens.
        self.top_counts: dict[int, int] = {}
        self._ops = ops
        self._processors = [processor(ops, tokens, vocab_size) for processor in PROCESSORS]
        self._host_table = np.zeros(len(tokens), TABLE_ROW)
        self._table: SamplingTable | None = None  # None while the device's copy is out of date

    def add_request(self, request: NewRequest) -> None:
        sampling = request.sampling
        self.sampling[request.row] = sampling
        if sampling.logprobs is None:
            self.top_counts.pop(request.row, None)
        else:
            self.top_counts[request.row] = sampling.logprobs
        for processor in self._processors:
            state = processor.prepare(request)
            if state is None:
                processor.states.pop(request.row, None)
            else:
                processor.states[request.row] = state

        row = self._host_table[request.row]
        row["temperature"] = 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature
        row["top_p"] = sampling.top_p
        row["min_p"] = sampling.min_p
        row["top_k"] = max(0, sampling.top_k)
        row["seed"] = (sampling.seed + 2**63) % 2**64 - 2**63  # the same 64 bits, signed
        self._table = None

    def sample(
        self, logits: Tensor, draws: Draws, rows: Tensor, positions: Tensor, masks: Masks
    ) -> Tensor:
        """Sample a token for each row of `logits`, which is changed in place.

        `rows` and `positions` are those of the draws, on the device.
        """
        for processor in self._processors:
            own_draws = draws.of_rows(processor.states)
            if own_draws:
                processor.apply(logits, own_draws)
        if masks:
            apply_masks(self._ops, logits, masks_of_draws(draws, masks))
        if self._table is None:
            self._table = self._upload_table()
        return self._ops.sample(logits, self._table, rows, positions)

    def _upload_table(self) -> SamplingTable:
        columns = {
            name: upload(self._host_table[name], self._ops.device, TABLE_ROW[name])
            for name in TABLE_ROW.names or ()
        }
        return SamplingTable(**columns)


def masks_of_draws(draws: Draws, masks: Masks) -> dict[int, bytes]:
    """Return them by row of logits. A draw beyond its request's masks gets none."""
    remaining = {row: iter(own) for row, own in masks.items()}
    found = {draw.logits_row: next(remaining[draw.row], b"") for draw in draws.of_rows(masks)}
    return {logits_row: mask for logits_row, mask in found.items() if mask}
