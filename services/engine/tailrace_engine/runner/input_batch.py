"""A step's tokens, at the fixed addresses that a captured forward pass reads."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tailrace_engine.runner.device_state import DeviceState
from tailrace_engine.runner.image_inputs import ImageInputs
from tailrace_engine.scheduler.plan import StepPlan
from tailrace_kernels.chunks import BatchLimits, Chunks, Ints, WorkLists
from tailrace_kernels.copies import upload
from tailrace_kernels.ops import Batch


class Views(NamedTuple):
    """The leading columns of the table, which has a column for each token."""

    token_ids: Tensor
    positions: Tensor
    rows: Tensor
    from_host: Tensor  # the positions, the rows and both kinds of flag together


class StepTokens(NamedTuple):
    """Where a plan's tokens lie in the batch."""

    rows: Sequence[int]
    positions: Sequence[int]
    to_sample: Sequence[int]  # indexes into the batch
    offsets: dict[int, int]  # by row: a token's index in the batch, less its position

    @property
    def is_all_decodes(self) -> bool:
        """Whether each chunk is one token that is only sampled from. It then has no `offsets`."""
        return not self.offsets


class InputBatch:
    """A token of padding is position 0 of the padding row, is tentative, and is not wanted."""

    def __init__(self, state: DeviceState, max_tokens: int, padded: Callable[[int], int]) -> None:
        self._state = state
        self._padded = padded
        size = padded(max_tokens)
        zeros = [0] * size
        padding = [zeros, zeros, [state.padding_row] * size, zeros, [1] * size]
        table = upload(padding, state.tokens.device)
        token_ids, positions, rows, wanted, tentative = table
        max_padding = max(padded(count) - count for count in range(1, max_tokens + 1))
        largest = BatchLimits(size, max_chunks=state.max_num_seqs + max_padding)
        self._work_lists = WorkLists(table.device, largest)
        self.batch = Batch(
            token_ids, positions, rows, state.adapters, wanted, tentative, self._work_lists
        )
        self._images = ImageInputs(state.images, self.batch) if state.images else None
        if self._images:
            self.batch = self._images.batch
        # A step flushes the CPU's caches, after which even a slice takes tens of microseconds.
        self.views = lru_cache(maxsize=512)(partial(make_views, table))

    def fill(self, plan: StepPlan) -> StepTokens:
        tokens = lay_out(plan)
        count = len(tokens.rows)
        size = self._padded(count)
        num_padding = size - count
        is_wanted, is_tentative = find_flags(plan, tokens)
        # An array takes a list's numbers more quickly than NumPy does.
        values = array("i", tokens.positions) + repeated(0, num_padding)
        values += array("i", tokens.rows) + repeated(self._state.padding_row, num_padding)
        values += is_wanted + repeated(0, num_padding)
        values += is_tentative + repeated(1, num_padding)
        table = np.frombuffer(values, np.int32).reshape(-1, size)

        views = self.views(size)
        views.from_host.copy_(upload(table, views.rows.device))
        # The ids come from the device, because the host may not have read the newest ones yet.
        views.token_ids.copy_(self._state.tokens[views.rows, views.positions])
        if self._images:
            self._images.fill(plan, size)
        self._work_lists.update(partial(self._find_chunks, table, tokens))
        return tokens

    def _find_chunks(self, table: Ints, tokens: StepTokens) -> Chunks:
        find = Chunks.of_decodes if tokens.is_all_decodes else Chunks.of_tokens
        chunks = find(positions=table[0], rows=table[1], is_tentative=table[3])
        return self._images.describe(chunks) if self._images else chunks


def lay_out(plan: StepPlan) -> StepTokens:
    chunk_rows, starts, sizes, all_num_logits = zip(*plan.chunks, strict=True)
    is_one_draw_each = sum(sizes) == sum(all_num_logits) == len(sizes)
    if is_one_draw_each and not (plan.prompt_logprobs or plan.drafts):
        return StepTokens(chunk_rows, starts, range(len(sizes)), {})
    rows: list[int] = []
    positions: list[int] = []
    to_sample: list[int] = []
    offsets = {}
    for row, start, size, num_logits in plan.chunks:
        offsets[row] = len(rows) - start
        rows += [row] * size
        positions += range(start, start + size)
        to_sample += range(len(rows) - num_logits, len(rows))
    return StepTokens(rows, positions, to_sample, offsets)


def find_flags(plan: StepPlan, tokens: StepTokens) -> tuple["array[int]", "array[int]"]:
    """Return which tokens' results will be read, and which tokens are guesses."""
    count = len(tokens.rows)
    is_tentative = repeated(0, count)
    if tokens.is_all_decodes:
        return repeated(1, count), is_tentative
    is_wanted = repeated(0, count)
    for index in tokens.to_sample:
        is_wanted[index] = 1
    for row, span in plan.prompt_logprobs.items():
        for position in span:
            is_wanted[tokens.offsets[row] + position] = 1
    for row, start, token_ids in plan.drafts:
        for position in range(start, start + len(token_ids)):
            is_tentative[tokens.offsets[row] + position] = 1
    return is_wanted, is_tentative


def repeated(value: int, count: int) -> "array[int]":
    return array("i", [value]) * count


def make_views(table: Tensor, count: int) -> Views:
    token_ids, positions, rows = table[:3, :count]
    return Views(token_ids, positions, rows, from_host=table[1:, :count])
