"""What lives on the device from step to step."""

import math

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.layout import KVCacheLayout, count_blocks
from tailrace_engine.models.base import Model
from tailrace_engine.scheduler.plan import StepPlan
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_kernels.copies import upload
from tailrace_kernels.memory import lazy_zeros
from tailrace_kernels.ops import PagedCache

ALIGNMENT = 16  # elements; Triton compiles other kernels for an address that is not aligned


class DeviceState:
    """The KV caches, and a row for each running request: its tokens, block tables and adapter.

    There is one row more than there are requests, and one block more than the pool has. The
    padding of a batch uses both. That null block also stands in for blocks behind a window.
    """

    def __init__(
        self, model: Model, config: SchedulerConfig, max_model_len: int, kv_dtype: torch.dtype
    ) -> None:
        layout = KVCacheLayout.of(model.cache_specs, model.max_positions)
        if layout.windows != config.windows:
            raise ValueError(f"the model has windows {layout.windows}, not {config.windows}")
        self._device = model.ops.device
        tensors = []
        for spec in layout.tensors:
            block = model.ops.kv_block_shape(spec.num_kv_heads, spec.head_dim, config.block_size)
            tensors.append(self._zeros((config.num_blocks + 1, *block), kv_dtype, huge=True))

        self.padding_row = config.max_num_seqs
        num_rows = config.max_num_seqs + 1
        table_shape = num_rows, count_blocks(max_model_len, config.block_size)
        shapes = [(num_rows, max_model_len), (num_rows,)] + [table_shape] * len(layout.windows)
        # They are views of one tensor, so that all of a step's changes are one write.
        sizes = [math.ceil(math.prod(shape) / ALIGNMENT) * ALIGNMENT for shape in shapes]
        self._buffer = self._zeros((sum(sizes),), torch.int32, huge=False)
        self.tokens, self.adapters, *self._block_tables = (
            piece[: math.prod(shape)].view(shape)
            for piece, shape in zip(self._buffer.split(sizes), shapes, strict=True)
        )
        for table in self._block_tables:
            table[self.padding_row].fill_(config.num_blocks)
        self.caches = [
            PagedCache(tensors[layer.tensor], self._block_tables[layer.group])
            for layer in layout.layers
        ]

    def update(self, plan: StepPlan) -> None:
        indexes: list[int] = []
        values: list[int] = []

        def write(table: Tensor, row: int, first: int, entries: list[int]) -> None:
            start = int(table.storage_offset()) + row * table.stride(0) + first
            indexes.extend(range(start, start + len(entries)))
            values.extend(entries)

        for request in plan.new_requests:
            write(self.tokens, request.row, 0, request.token_ids)
            write(self.adapters, request.row, 0, [request.sampling.adapter])
        for update in plan.block_updates:
            write(self._block_tables[update.group], update.row, update.first, update.ids)
        for draft in plan.drafts:
            write(self.tokens, draft.row, draft.start, draft.token_ids)
        if values:
            self._buffer.index_copy_(
                0, upload(indexes, self._device, np.int64), upload(values, self._device)
            )

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype, *, huge: bool) -> Tensor:
        if self._device.type == "cpu":
            return lazy_zeros(shape, dtype, huge=huge)
        return torch.zeros(shape, dtype=dtype, device=self._device)
