"""Applies each request's biases, penalties and bans to its logits, then draws."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_engine.messages import Sampling
from tailrace_engine.scheduler.plan import Masks, NewRequest
from tailrace_kernels.copies import upload
from tailrace_kernels.ops import Ops, SamplingTable

GREEDY_BELOW = 1e-5
HISTORY_AT_ONCE = 1 << 22


class Draw(NamedTuple):
    """One row of logits: those that follow `position` of the request in `row`."""

    row: int
    position: int


class TokenLists:
    """A request's lists as arrays, made once: each may be as long as the vocabulary."""

    def __init__(self, sampling: Sampling) -> None:
        self.biased = np.fromiter(sampling.logit_bias, np.int64)
        self.biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self.stops = np.fromiter(sampling.stop_token_ids, np.int64)
        self._allowed = np.fromiter(sampling.allowed_token_ids, np.int64)

    def allowed_mask(self, vocab_size: int) -> bytes:
        is_allowed = np.zeros(vocab_size, bool)
        is_allowed[self._allowed] = True
        return np.packbits(is_allowed, bitorder="little").tobytes()


class Sampler:
    """Works from the rows' tokens at each step, so there is no state to lose or rebuild."""

    def __init__(self, ops: Ops[Any], tokens: Tensor) -> None:
        """`tokens` holds each row's prompt and output so far."""
        self._ops, self._tokens, self._device = ops, tokens, ops.device
        self.sampling = [Sampling(1)] * len(tokens)
        self._prompt_lengths = [0] * len(tokens)
        self._lists = [TokenLists(Sampling(1))] * len(tokens)
        kinds = np.float32, np.float32, np.float32, np.int32, np.int64
        self._options: list[Any] = [np.zeros(len(tokens), kind) for kind in kinds]
        self._table: SamplingTable | None = None

    def admit(self, admission: NewRequest) -> None:
        row, s = admission.row, admission.sampling
        self.sampling[row], self._prompt_lengths[row] = s, admission.num_prompt_tokens
        self._lists[row] = TokenLists(s)
        temperature = 0 if s.temperature < GREEDY_BELOW else s.temperature
        values = temperature, s.top_p, s.min_p, max(0, s.top_k), (s.seed + 2**63) % 2**64 - 2**63
        for column, value in zip(self._options, values, strict=True):
            column[row] = value
        self._table = None

    def sample(
        self, logits: Tensor, draws: list[Draw], rows: Tensor, positions: Tensor, masks: Masks
    ) -> Tensor:
        """Draw a token for each row of `logits`, which is changed in place."""
        self._bias(logits, draws)
        penalised = [i for i, draw in enumerate(draws) if is_penalised(self.sampling[draw.row])]
        step = max(1, HISTORY_AT_ONCE // self._tokens.shape[1])
        for at in range(0, len(penalised), step):
            self._penalise(logits, draws, penalised[at : at + step])
        self._mask(logits, draws, masks)
        if not self._table:
            self._table = SamplingTable(*(upload(x, self._device, x.dtype) for x in self._options))
        return self._ops.sample(logits, self._table, rows, positions)

    def _bias(self, logits: Tensor, draws: list[Draw]) -> None:
        places: list[NDArray[np.int64]] = []
        values: list[NDArray[np.float32]] = []
        for index, (row, position) in enumerate(draws):
            s, base = self.sampling[row], index * logits.shape[1]
            lists = self._lists[row]
            if s.logit_bias:
                places.append(base + lists.biased)
                values.append(lists.biases)
            if position + 1 - self._prompt_lengths[row] < s.min_tokens:
                places.append(base + lists.stops)
                values.append(np.full(len(lists.stops), -math.inf, np.float32))
        if places:
            logits.view(-1).index_add_(
                0,
                upload(np.concatenate(places), self._device, np.int64),
                upload(np.concatenate(values), self._device, np.float32),
            )

    def _penalise(self, logits: Tensor, draws: list[Draw], indexes: list[int]) -> None:
        chosen = [(index, *draws[index]) for index in indexes]
        whole = [(index, row, at, self._prompt_lengths[row]) for index, row, at in chosen]
        index, row, last, prompt = upload(whole, self._device, np.int64).T[..., None]
        factors = [
            (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
            for s in (self.sampling[row] for _, row, _ in chosen)
        ]
        repetition, frequency, presence = upload(factors, self._device, np.float32).T[..., None]
        at = torch.arange(max(position for *_, position in chosen) + 1, device=self._device)
        flat, base = logits.view(-1), index * logits.shape[1]

        # Positions out of range repeat the last token. Writing one value twice does no harm.
        history = base + self._tokens[row, at.minimum(last)]
        seen = flat[history]
        flat[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        if any(each[1] or each[2] for each in factors):
            is_output = (at >= prompt) & (at <= last)
            flat.scatter_add_(0, history.flatten(), (is_output * -frequency).flatten())
            output = history.where(is_output, history[:, -1:])
            flat[output] = flat[output] - presence * (last >= prompt)

    def _mask(self, logits: Tensor, draws: list[Draw], masks: Masks) -> None:
        listed: dict[int, bytes] = {}
        masked: dict[int, bytes] = {}
        for index, (row, _) in enumerate(draws):
            if self.sampling[row].allowed_token_ids:
                listed[index] = self._lists[row].allowed_mask(logits.shape[1])
            if mask := masks.get(row):
                masked[index] = mask
        for each in listed, masked:
            if each:
                self._ban_all_but(logits, each)

    def _ban_all_but(self, logits: Tensor, masks: dict[int, bytes]) -> None:
        """`masks` are by row of `logits`, in order."""
        allowed = np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
        bits = np.unpackbits(~allowed, axis=1, count=logits.shape[1], bitorder="little")
        banned = upload(bits.view(bool), self._device, bool)
        if len(masks) == len(logits):
            logits.masked_fill_(banned, -math.inf)
            return
        indexes = upload(list(masks), self._device, np.int64)
        chosen = logits.index_select(0, indexes)
        logits.index_copy_(0, indexes, chosen.masked_fill_(banned, -math.inf))


def is_penalised(s: Sampling) -> bool:
    return bool(s.presence_penalty or s.frequency_penalty or s.repetition_penalty != 1)
