"""A step's token ids, positions and rows, at the fixed addresses that a captured pass reads."""

from collections.abc import Callable
from functools import lru_cache, partial

from torch import Tensor

from tailrace_engine.state import DeviceState
from tailrace_engine.transfer import upload
from tailrace_kernels.ops import Batch


class Inputs:
    """Padding is position 0 of the spare row."""

    def __init__(self, state: DeviceState, most: int, padded: Callable[[int], int]) -> None:
        self._state, self._padded, size = state, padded, padded(most)
        table = upload([[0] * size, [0] * size, [state.spare_row] * size], state.tokens.device)
        token_ids, positions, rows = table
        self.batch = Batch(token_ids, positions, rows, state.block_tables, state.adapters)
        # On a CPU each step empties the caches, and then even a slice takes tens of microseconds.
        self._views = lru_cache(maxsize=512)(partial(first_columns, table))

    def fill(self, rows: list[int], positions: list[int]) -> None:
        state, padding = self._state, self._padded(len(rows)) - len(rows)
        places, token_ids, at, owners = self._views(len(rows) + padding)
        values = [positions + [0] * padding, rows + [state.spare_row] * padding]
        places.copy_(upload(values, places.device))
        token_ids.copy_(state.tokens[owners, at])

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        """The rows and the positions of so many tokens."""
        _, _, positions, rows = self._views(count)
        return rows, positions


def first_columns(table: Tensor, count: int) -> tuple[Tensor, ...]:
    return table[1:, :count], *table[:, :count]
