"""Logits processors: each applies one sampling option to the logits, before a token is sampled.

A processor reads a request's past from its row of tokens, and keeps nothing that changes from step
to step. So there is nothing to rebuild after a preemption, or to undo after a rejected draft. It
must not read from the device, and a request's result must not depend on the rest of the batch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tailrace_engine.scheduler.plan import NewRequest
from tailrace_kernels.copies import upload
from tailrace_kernels.ops import Ops

MAX_HISTORY_ELEMENTS = 1 << 22  # bounds the memory that penalties take at once

State = TypeVar("State")


class Draw(NamedTuple):
    """A token to sample: the one that follows `position` of the request in `row`."""

    logits_row: int
    row: int
    position: int


class Draws(NamedTuple):
    """A step's draws, with an entry for each row of logits."""

    rows: Sequence[int]
    positions: Sequence[int]

    def of_rows(self, wanted: Collection[int]) -> list[Draw]:
        if not wanted:
            return []
        return [
            Draw(index, row, self.positions[index])
            for index, row in enumerate(self.rows)
            if row in wanted
        ]


class LogitsProcessor(ABC, Generic[State]):
    def __init__(self, ops: Ops[Any], tokens: Tensor, vocab_size: int) -> None:
        """`tokens` holds each row's prompt and its output so far."""
        self.ops = ops
        self.tokens = tokens
        self.vocab_size = vocab_size
        self.states: dict[int, State] = {}  # by row, for the requests that use this option

    @abstractmethod
    def prepare(self, request: NewRequest) -> State | None:
        """Return what `apply` needs to know of a request, or None if it does not use the option."""

    @abstractmethod
    def apply(self, logits: Tensor, draws: list[Draw]) -> None:
        """Change the draws' logits in place. There is at least one draw, and each has a state."""

    def histories(self, draws: list[Draw]) -> Iterator["History"]:
        size = max(1, MAX_HISTORY_ELEMENTS // self.tokens.shape[1])
        for start in range(0, len(draws), size):
            yield History(self.tokens, draws[start : start + size], self.vocab_size)


class History:
    """Each draw's tokens so far, as a row of indexes into the flattened logits."""

    def __init__(self, tokens: Tensor, draws: list[Draw], vocab_size: int) -> None:
        self.draws = draws
        logits_rows, rows, self.last_positions = as_columns(draws, tokens.device, np.int64)
        length = max(draw.position for draw in draws) + 1
        self.positions = torch.arange(length, device=tokens.device)
        # A shorter history is filled up with its last token.
        token_ids = tokens[rows, self.positions.minimum(self.last_positions)]
        self.indexes = logits_rows * vocab_size + token_ids


class Biases(NamedTuple):
    """They are arrays, made once, because there may be one for each token of the vocabulary."""

    token_ids: NDArray[np.int64]
    values: NDArray[np.float32]


class LogitBias(LogitsProcessor[Biases]):
    def prepare(self, request: NewRequest) -> Biases | None:
        biases = request.sampling.logit_bias
        if not biases:
            return None
        return Biases(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32))

    def apply(self, logits: Tensor, draws: list[Draw]) -> None:
        add_biases(logits, {draw.logits_row: self.states[draw.row] for draw in draws})


class StopBan(NamedTuple):
    min_len: int  # of the prompt and the output together
    biases: Biases


class MinTokens(LogitsProcessor[StopBan]):
    """Bans the stop tokens until the output is long enough."""

    def prepare(self, request: NewRequest) -> StopBan | None:
        if not request.sampling.min_tokens:
            return None
        token_ids = np.fromiter(request.sampling.stop_token_ids, np.int64)
        biases = Biases(token_ids, np.full(len(token_ids), -math.inf, np.float32))
        return StopBan(request.num_prompt_tokens + request.sampling.min_tokens, biases)

    def apply(self, logits: Tensor, draws: list[Draw]) -> None:
        biases = {}
        for draw in draws:
            ban = self.states[draw.row]
            if draw.position + 1 < ban.min_len:
                biases[draw.logits_row] = ban.biases
        if biases:
            add_biases(logits, biases)


class RepetitionPenalty(LogitsProcessor[float]):
    """Scales the logit of each token that is in the prompt or the output, once."""

    def prepare(self, request: NewRequest) -> float | None:
        penalty = request.sampling.repetition_penalty
        return None if penalty == 1 else penalty

    def apply(self, logits: Tensor, draws: list[Draw]) -> None:
        flat = logits.view(-1)
        for history in self.histories(draws):
            values = [[self.states[draw.row]] for draw in history.draws]
            penalty = upload(values, logits.device, np.float32)
            seen = flat[history.indexes]
            # A token that came twice gets the same value twice, which does no harm.
            flat[history.indexes] = torch.where(seen > 0, seen / penalty, seen * penalty)


class OutputPenalty(NamedTuple):
    num_prompt_tokens: int
    frequency: float
    presence: float


class FrequencyAndPresencePenalties(LogitsProcessor[OutputPenalty]):
    """Lowers a token's logit for each time that it is in the output, and once more if it is."""

    def prepare(self, request: NewRequest) -> OutputPenalty | None:
        frequency = request.sampling.frequency_penalty
        presence = request.sampling.presence_penalty
        if not (frequency or presence):
            return None
        return OutputPenalty(request.num_prompt_tokens, frequency, presence)

    def apply(self, logits: Tensor, draws: list[Draw]) -> None:
        flat = logits.view(-1)
        for history in self.histories(draws):
            states = [self.states[draw.row] for draw in history.draws]
            factors = [(state.frequency, state.presence) for state in states]
            frequency, presence = as_columns(factors, logits.device, np.float32)
            prompt_len = upload([[state.num_prompt_tokens] for state in states], logits.device)

            positions = history.positions
            is_output = (positions >= prompt_len) & (positions <= history.last_positions)
            flat.scatter_add_(0, history.indexes.flatten(), (is_output * -frequency).flatten())

            # The last token stands in for the prompt's. It is output, if there is any output.
            output = history.indexes.where(is_output, history.indexes[:, -1:])
            has_output = history.last_positions >= prompt_len
            flat[output] = flat[output] - presence * has_output


class AllowedTokens(LogitsProcessor[bytes]):
    def prepare(self, request: NewRequest) -> bytes | None:
        if not request.sampling.allowed_token_ids:
            return None
        is_allowed = np.zeros(self.vocab_size, bool)
        is_allowed[np.fromiter(request.sampling.allowed_token_ids, np.int64)] = True
        return np.packbits(is_allowed, bitorder="little").tobytes()

    def apply(self, logits: Tensor, draws: list[Draw]) -> None:
        apply_masks(self.ops, logits, {draw.logits_row: self.states[draw.row] for draw in draws})


# They are applied in this order, and changing it would change seeded answers.
PROCESSORS: list[type[LogitsProcessor[Any]]] = [
    LogitBias,
    MinTokens,
    RepetitionPenalty,
    FrequencyAndPresencePenalties,
    AllowedTokens,
]


def as_columns(records: list[Any], device: torch.device, dtype: type[np.generic]) -> Tensor:
    """Upload tuples as [fields, records, 1], so that each field broadcasts along a history."""
    return upload(records, device, dtype).T[..., None]


def add_biases(logits: Tensor, biases: Mapping[int, Biases]) -> None:
    """`biases` are by row of `logits`."""
    indexes = [row * logits.shape[1] + each.token_ids for row, each in biases.items()]
    values = [each.values for each in biases.values()]
    logits.view(-1).index_add_(
        0,
        upload(np.concatenate(indexes), logits.device, np.int64),
        upload(np.concatenate(values), logits.device, np.float32),
    )


def apply_masks(ops: Ops[Any], logits: Tensor, masks: Mapping[int, bytes]) -> None:
    """Ban each token whose bit is not set. `masks` are by row of `logits`, in ascending order."""
    if masks:
        allowed = np.frombuffer(bytearray().join(masks.values()), np.uint8)
        ops.mask(logits, list(masks), allowed.reshape(len(masks), -1))
