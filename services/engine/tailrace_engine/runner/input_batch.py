"""A step's tokens, at the fixed addresses that a captured forward pass reads."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from tailrace_engine.runner.device_state import DeviceState
from tailrace_kernels.copies import upload
from tailrace_kernels.ops import Batch


class Views(NamedTuple):
    """The leading columns of the table, which has a column for each token."""

    token_ids: Tensor
    positions: Tensor
    rows: Tensor
    from_host: Tensor  # the positions, the rows and both kinds of flag together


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
        self.batch = Batch(token_ids, positions, rows, state.adapters, wanted, tentative)
        # A step flushes the CPU's caches, after which even a slice takes tens of microseconds.
        self.views = lru_cache(maxsize=512)(partial(make_views, table))

    def fill(
        self, rows: list[int], positions: list[int], wanted: Iterable[int], drafts: Iterable[int]
    ) -> None:
        """`wanted` indexes the tokens whose results will be read, and `drafts` the guesses."""
        size = self._padded(len(rows))
        num_padding = size - len(rows)
        is_wanted = [0] * size
        for index in wanted:
            is_wanted[index] = 1
        is_tentative = [0] * len(rows) + [1] * num_padding
        for index in drafts:
            is_tentative[index] = 1
        padded_positions = positions + [0] * num_padding
        padded_rows = rows + [self._state.padding_row] * num_padding
        views = self.views(size)
        from_host = [padded_positions, padded_rows, is_wanted, is_tentative]
        views.from_host.copy_(upload(from_host, views.rows.device))
        # The ids come from the device, because the host may not have read the newest ones yet.
        views.token_ids.copy_(self._state.tokens[views.rows, views.positions])


def make_views(table: Tensor, count: int) -> Views:
    token_ids, positions, rows = table[:3, :count]
    return Views(token_ids, positions, rows, from_host=table[1:, :count])
