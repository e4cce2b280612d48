"""A step's tokens, at the fixed addresses that a captured pass reads."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial

from torch import Tensor

from tailrace_engine.runner.device_state import DeviceState
from tailrace_kernels.copies import upload
from tailrace_kernels.ops import Batch


class InputBatch:
    """Padding is position 0 of the spare row."""

    def __init__(self, state: DeviceState, most: int, padded: Callable[[int], int]) -> None:
        self._state, self._padded = state, padded
        fillers = 0, 0, state.spare_row, 0
        table = upload([[each] * padded(most) for each in fillers], state.tokens.device)
        token_ids, positions, rows, wanted = table
        self.batch = Batch(token_ids, positions, rows, state.adapters, wanted)
        # On a CPU each step empties the caches, and then even a slice takes tens of microseconds.
        self._views = lru_cache(maxsize=512)(partial(first_columns, table))

    def fill(self, rows: list[int], positions: list[int], wanted: Iterable[int]) -> None:
        """`wanted` are the indexes of the tokens whose results will be read."""
        state, size = self._state, self._padded(len(rows))
        padding, flags = size - len(rows), [0] * size
        for index in wanted:
            flags[index] = 1
        uploaded, token_ids, at, owners = self._views(size)
        values = [positions + [0] * padding, rows + [state.spare_row] * padding, flags]
        uploaded.copy_(upload(values, uploaded.device))
        token_ids.copy_(state.tokens[owners, at])

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        """The rows and the positions of so many tokens."""
        _, _, positions, rows = self._views(count)
        return rows, positions


def first_columns(table: Tensor, count: int) -> tuple[Tensor, ...]:
    return table[1:, :count], *table[:3, :count]
