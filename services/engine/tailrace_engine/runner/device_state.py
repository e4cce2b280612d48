"""What lives on the device from step to step."""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from tailrace_engine.kv_cache.layout import aligned, count_blocks
from tailrace_engine.models.base import Model
from tailrace_engine.runner.cache_tensors import CacheTensors, zeros
from tailrace_engine.runner.image_inputs import ImageLayouts
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.plan import StepPlan
from tailrace_kernels.copies import upload


class Place(NamedTuple):
    """Where a table lies in the buffer that holds them all."""

    offset: int
    row_stride: int

    def locate(self, row: int, column: int) -> int:
        return self.offset + row * self.row_stride + column


class DeviceState:
    """The caches, and a row for each running request: its tokens, blocks, adapter and images.

    There is one row more than there are requests. The padding of a batch uses it, and all of its
    block tables name the null block. That block also stands in for blocks behind a window.
    """

    def __init__(
        self,
        model: Model,
        config: SchedulerConfig,
        max_model_len: int,
        kv_dtype: torch.dtype,
        *,
        share_states: bool = False,
    ) -> None:
        self._device = model.ops.device
        self.max_num_seqs = config.max_num_seqs
        self.padding_row = config.max_num_seqs
        num_rows = config.max_num_seqs + 1
        table_shape = num_rows, count_blocks(max_model_len, config.block_size)
        shapes = [(num_rows, max_model_len), (num_rows,)] + [table_shape] * len(config.windows)
        # They are views of one tensor, so that all of a step's changes are one write.
        sizes = [aligned(math.prod(shape)) for shape in shapes]
        self._buffer = zeros((sum(sizes),), torch.int32, self._device, huge=False)
        self.tokens, self.adapters, *self._block_tables = (
            piece[: math.prod(shape)].view(shape)
            for piece, shape in zip(self._buffer.split(sizes), shapes, strict=True)
        )
        tables = [self.tokens, self.adapters, *self._block_tables]
        self._places = [Place(int(table.storage_offset()), table.stride(0)) for table in tables]
        self.caches = CacheTensors(
            model, config, kv_dtype, self._block_tables, share_states=share_states
        )
        for table in self._block_tables:
            table[self.padding_row].fill_(config.num_blocks)
        self.images = ImageLayouts(config.images) if config.images else None

    def update(self, plan: StepPlan) -> None:
        indexes: list[int] = []
        values: list[int] = []

        def write(start: int, entries: list[int]) -> None:
            indexes.extend(range(start, start + len(entries)))
            values.extend(entries)

        tokens, adapters, *block_tables = self._places
        for request in plan.new_requests:
            write(tokens.locate(request.row, 0), request.token_ids)
            write(adapters.locate(request.row, 0), [request.sampling.adapter])
        for row, group, first, ids in plan.block_updates:
            write(block_tables[group].locate(row, first), ids)
        for row, start, token_ids in chain(plan.drafts, plan.known_tokens):
            write(tokens.locate(row, start), token_ids)
        if values:
            self._buffer.index_copy_(
                0, upload(indexes, self._device, np.int64), upload(values, self._device)
            )
        for copy in plan.copies:
            self.caches.copy(copy)
        if self.images:
            self.images.update(plan)
