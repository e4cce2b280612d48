"""The tensors of the KV pool and of the recurrent states, and each layer's view of them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.copies import BlockLoad, BlockSave, Copy, StateCopy
from tailrace_engine.kv_cache.layout import FLOAT32_BYTES, KVCacheLayout
from tailrace_engine.kv_cache.spec import AttentionSpec, StateSpec
from tailrace_engine.models.base import Model
from tailrace_engine.runner.block_transfer import BlockTransfer
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_kernels.copies import upload
from tailrace_kernels.memory import lazy_zeros
from tailrace_kernels.ops import Ops, PagedCache


class CacheTensors:
    """There is one block more than the pool has: the null block, which padding writes to."""

    def __init__(
        self,
        model: Model,
        config: SchedulerConfig,
        kv_dtype: torch.dtype,
        block_tables: Sequence[Tensor],
        *,
        share_states: bool = False,
    ) -> None:
        """With `share_states` all rows use one state, which is good only for measuring memory."""
        layout = layout_of(model, config.block_size)
        itemsize = kv_dtype.itemsize
        needed = layout.windows, layout.blocks_per_state(itemsize)
        if needed != (config.windows, config.blocks_per_state):
            raise ValueError(f"the model needs windows and blocks_per_state of {needed}")
        self._device = model.ops.device
        pool_shape = config.num_blocks + 1, layout.page_size
        self._pool = [zeros(pool_shape, kv_dtype, self._device) for _ in range(layout.num_tensors)]
        self.transfer = BlockTransfer(self._pool, model.shard)
        # A row is padded to whole blocks, so that a snapshot is a copy of whole pages.
        row_size = config.blocks_per_state * layout.block_bytes(itemsize) // FLOAT32_BYTES
        states_shape = 1 if share_states else config.max_num_seqs, row_size
        self._states = zeros(states_shape, torch.float32, self._device)
        self._states = self._states.expand(config.max_num_seqs, -1)

        self.layers: list[PagedCache | Tensor] = []
        for layer, spec in enumerate(model.cache_specs):
            if isinstance(spec, StateSpec):
                self.layers.append(self._states.narrow(1, layout.state_offsets[layer], spec.size))
                continue
            group, tensor, offset = layout.page_places[layer]
            shape = block_shape(model.ops, config.block_size, spec)
            blocks = self._pool[tensor].narrow(1, offset, math.prod(shape)).unflatten(1, shape)
            self.layers.append(PagedCache(blocks, block_tables[group]))

    def copy(self, copy: Copy) -> None:
        if isinstance(copy, BlockLoad):
            self.transfer.load(copy)
        elif isinstance(copy, BlockSave):
            self.transfer.save(copy.blocks)
        else:
            self._copy_state(copy)

    def _copy_state(self, copy: StateCopy) -> None:
        blocks = upload(copy.blocks, self._device, np.int64)
        # Only bits are moved, and torch moves the widest type fastest.
        state = self._states[copy.row].view(torch.int64).view(len(self._pool), len(blocks), -1)
        for tensor, pages in zip(self._pool, state, strict=True):
            if copy.is_save:
                tensor.view(torch.int64).index_copy_(0, blocks, pages)
            else:
                torch.index_select(tensor.view(torch.int64), 0, blocks, out=pages)


def layout_of(model: Model, block_size: int) -> KVCacheLayout:
    """It raises ValueError for a block size that the back end does not support."""
    shape_of = partial(block_shape, model.ops, block_size)
    return KVCacheLayout.of(
        model.cache_specs, model.max_positions, lambda spec: math.prod(shape_of(spec))
    )


def block_shape(ops: Ops[Any], block_size: int, spec: AttentionSpec) -> tuple[int, ...]:
    return ops.kv_block_shape(
        spec.num_kv_heads, spec.head_dim, block_size, is_latent=spec.is_latent
    )


def zeros(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, huge: bool = True
) -> Tensor:
    if device.type == "cpu" and all(shape):
        return lazy_zeros(shape, dtype, huge=huge)
    return torch.zeros(shape, dtype=dtype, device=device)
