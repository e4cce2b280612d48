"""What lives on the device from step to step."""

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.models.base import Model
from tailrace_engine.scheduler.plan import StepPlan
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_kernels.copies import upload
from tailrace_kernels.memory import lazy_zeros
from tailrace_kernels.ops import PagedCache


class DeviceState:
    """The KV caches, and for each running request a row of tokens, of blocks, and an adapter.

    One more row and one more block take the writes of a batch's padding.
    """

    def __init__(
        self,
        model: Model,
        limits: SchedulerConfig,
        max_model_len: int,
        kv_dtype: torch.dtype,
    ) -> None:
        self._device, self.spare_row = model.ops.device, limits.max_num_seqs
        pools = [
            self._zeros(
                (
                    limits.num_blocks + 1,
                    *model.ops.kv_block_shape(s.num_kv_heads, s.head_dim, limits.block_size),
                ),
                kv_dtype,
                huge=True,
            )
            for s in model.cache_specs
        ]
        # Views of one tensor, so that all of a step's changes are one write.
        rows, max_blocks = self.spare_row + 1, -(-max_model_len // limits.block_size)
        sizes = [rows * width + -rows * width % 16 for width in (max_model_len, max_blocks, 1)]
        self._all = self._zeros((sum(sizes),), torch.int32, huge=False)
        tokens, blocks, adapters = self._all.split(sizes)
        self.tokens = tokens[: rows * max_model_len].view(rows, -1)
        self.block_tables = blocks[: rows * max_blocks].view(rows, -1)
        self.adapters = adapters[:rows]
        self.caches = [PagedCache(pool, self.block_tables) for pool in pools]
        self.block_tables[self.spare_row].fill_(limits.num_blocks)

    def update(self, plan: StepPlan) -> None:
        writes = [(self.block_tables, *each) for each in plan.blocks]
        writes += [(self.tokens, *each) for each in plan.drafts]
        for admission in plan.new_requests:
            writes.append((self.tokens, admission.row, 0, admission.token_ids))
            writes.append((self.adapters, admission.row, 0, [admission.sampling.adapter]))
        places: list[int] = []
        values: list[int] = []
        for table, row, first, new in writes:
            start = int(table.storage_offset()) + row * table.stride(0) + first
            places += range(start, start + len(new))
            values += new
        if values:
            self._all.index_copy_(
                0, upload(places, self._device, np.int64), upload(values, self._device)
            )

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype, *, huge: bool) -> Tensor:
        if self._device.type == "cpu":
            return lazy_zeros(shape, dtype, huge=huge)
        return torch.zeros(shape, dtype=dtype, device=self._device)
