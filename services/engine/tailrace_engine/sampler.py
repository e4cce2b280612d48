"""Applies each request's biases, penalties and bans to its logits, then draws."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace_engine.messages import Sampling
from tailrace_engine.plan import Admission, Chunk
from tailrace_kernels.ops import Ops, SamplingTable

GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, ops: Ops[Any], tokens: Tensor) -> None:
        """`tokens` holds each row's prompt and output so far."""
        self._ops, self._tokens = ops, tokens
        rows = len(tokens)
        self._table = SamplingTable(
            temperature=torch.zeros(rows),
            top_p=torch.ones(rows),
            min_p=torch.zeros(rows),
            top_k=torch.zeros(rows, dtype=torch.int32),
            seed=torch.zeros(rows, dtype=torch.int64),
        )
        self._adjustments: list[Adjustment | None] = [None] * rows

    def admit(self, admission: Admission) -> None:
        row, sampling, table = admission.row, admission.sampling, self._table
        table.temperature[row] = 0 if sampling.temperature < GREEDY_BELOW else sampling.temperature
        table.top_p[row], table.min_p[row] = sampling.top_p, sampling.min_p
        table.top_k[row] = max(0, sampling.top_k)
        table.seed[row] = (sampling.seed + 2**63) % 2**64 - 2**63
        self._adjustments[row] = Adjustment.of(sampling, admission.num_prompt_tokens)

    def sample(
        self,
        logits: Tensor,
        chunks: list[Chunk],
        rows: Tensor,
        positions: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Draw a token for each row of `logits`, which is changed in place."""
        index = 0
        for row, start, size, num_logits in chunks:
            if adjustment := self._adjustments[row]:
                for i, length in enumerate(range(start + size - num_logits + 1, start + size + 1)):
                    adjustment.apply(logits[index + i], self._tokens[row, :length])
            index += num_logits
        if mask is not None:
            logits.masked_fill_(~mask, -math.inf)
        return self._ops.sample(logits, self._table, rows, positions)


@dataclass(frozen=True)
class Adjustment:
    """Computed from the row's tokens at each step, so there is no state to lose or rebuild."""

    sampling: Sampling
    num_prompt_tokens: int
    biased: Tensor
    biases: Tensor
    stops: Tensor
    allowed: Tensor

    @classmethod
    def of(cls, sampling: Sampling, num_prompt_tokens: int) -> "Adjustment | None":
        s = sampling
        penalised = s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1
        if not (penalised or s.logit_bias or s.min_tokens or s.allowed_token_ids):
            return None
        biased, stops, allowed = (
            torch.tensor(list(ids), dtype=torch.int64)
            for ids in (s.logit_bias, s.stop_token_ids, s.allowed_token_ids)
        )
        biases = torch.tensor(list(s.logit_bias.values()), dtype=torch.float32)
        return cls(s, num_prompt_tokens, biased, biases, stops, allowed)

    def apply(self, logits: Tensor, history: Tensor) -> None:
        s, output = self.sampling, history[self.num_prompt_tokens :]
        if s.logit_bias:
            logits[self.biased] += self.biases
        if s.repetition_penalty != 1:
            seen = logits[history]
            logits[history] = torch.where(
                seen > 0, seen / s.repetition_penalty, seen * s.repetition_penalty
            )
        if s.frequency_penalty:
            logits.index_add_(0, output, logits.new_full(output.shape, -s.frequency_penalty))
        if s.presence_penalty:
            logits[output] -= s.presence_penalty  # once, however often an id repeats
        if len(output) < s.min_tokens:
            logits[self.stops] = -math.inf
        if s.allowed_token_ids:
            kept = logits[self.allowed]
            logits.fill_(-math.inf)[self.allowed] = kept
