"""Copies whole blocks between the pool and the host, for the KV store.

On the host a block is its page of each of the pool's tensors, for one rank after another.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.copies import BlockData, BlockLoad
from tailrace_engine.layers.shard import Shard
from tailrace_kernels.copies import upload

# Blocks pass through a buffer, which must fit a CPU's cache or a GPU's spare memory.
CPU_STAGING_BYTES = 4 << 20
GPU_STAGING_BYTES = 64 << 20


class BlockTransfer:
    def __init__(self, pool: Sequence[Tensor], shard: Shard) -> None:
        # Only bits are moved, and torch moves the widest type fastest.
        self._pool = [tensor.view(torch.int64) for tensor in pool]
        self._shard = shard
        self._device = pool[0].device
        self._block_shape = len(pool), self._pool[0].shape[1]
        block_bytes = len(pool) * pool[0][0].nbytes * shard.size
        staging_bytes = GPU_STAGING_BYTES if pool[0].is_cuda else CPU_STAGING_BYTES
        self._blocks_at_once = max(1, staging_bytes // block_bytes)
        self._saved: list[BlockData] = []

    @cached_property
    def _staging(self) -> Tensor:
        return self._pool[0].new_empty(self._blocks_at_once, *self._block_shape)

    def load(self, load: BlockLoad) -> None:
        """The data must live until the device has copied it."""
        all_ids = upload(load.blocks, self._device, np.int64)
        remaining = iter(load.data)
        for ids in all_ids.split(self._blocks_at_once):
            staging = self._staging[: len(ids)]
            for block, data in zip(staging, remaining, strict=False):
                ranks = torch.from_numpy(data).view(torch.int64).view(-1, *self._block_shape)
                block.copy_(ranks[self._shard.rank], non_blocking=True)
            for tensor, pages in zip(self._pool, staging.unbind(1), strict=True):
                tensor.index_copy_(0, ids, pages)

    def save(self, blocks: list[int]) -> None:
        for ids in upload(blocks, self._device, np.int64).split(self._blocks_at_once):
            staging = self._staging[: len(ids)].view(len(self._pool), len(ids), -1)
            for tensor, pages in zip(self._pool, staging, strict=True):
                torch.index_select(tensor, 0, ids, out=pages)
            if self._shard.size > 1:
                row = staging.view(1, -1)
                ranks = self._shard.all_gather(row, row.numel() * self._shard.size)
                staging = ranks.view(-1, *staging.shape[1:])
            if self._shard.rank:
                continue
            for block in staging.unbind(1):
                # Each gets memory of its own, since the store keeps some far longer than others.
                host = torch.empty(block.shape, dtype=block.dtype, pin_memory=block.is_cuda)
                host.copy_(block, non_blocking=True)
                self._saved.append(host.numpy().view(np.uint8).ravel())

    def take_saved(self) -> Callable[[], list[BlockData]]:
        """Return a function that waits for the saves since the last call, and gives their data."""
        saved = self._saved
        self._saved = []
        if not saved or self._device.type != "cuda":
            return lambda: saved
        done = torch.cuda.current_stream().record_event()

        def wait() -> list[BlockData]:
            done.synchronize()
            return saved

        return wait
