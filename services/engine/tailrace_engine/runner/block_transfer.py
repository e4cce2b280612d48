"""Copies whole blocks between the pool and the host, for the KV store.

On the host a block is its page of each of the pool's tensors, for one rank after another.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tailrace_engine.kv_cache.copies import BlockData, BlockLoad
from tailrace_engine.layers.shard import Shard
from tailrace_kernels.copies import upload

# Blocks pass through a buffer of this size, which fits a CPU's cache and a GPU's spare memory.
STAGING_BYTES = 16 << 20


class BlockTransfer:
    def __init__(self, pool: Sequence[Tensor], shard: Shard) -> None:
        # Only bits are moved, and torch moves the widest type fastest.
        self._pool = [tensor.view(torch.int64) for tensor in pool]
        self._shard = shard
        self._device = pool[0].device
        self._block_shape = len(pool), self._pool[0].shape[1]
        block_bytes = len(pool) * pool[0][0].nbytes * shard.size
        self._blocks_at_once = max(1, STAGING_BYTES // block_bytes)
        self._saved: list[BlockData] = []

    def load(self, load: BlockLoad) -> None:
        """The data must live until the device has copied it."""
        all_ids = upload(load.blocks, self._device, np.int64)
        remaining = iter(load.data)
        for ids in all_ids.split(self._blocks_at_once):
            staging = self._pool[0].new_empty(len(ids), *self._block_shape)
            for block, data in zip(staging, remaining, strict=False):
                ranks = torch.from_numpy(data).view(torch.int64).view(-1, *self._block_shape)
                block.copy_(ranks[self._shard.rank], non_blocking=True)
            for tensor, pages in zip(self._pool, staging.unbind(1), strict=True):
                tensor.index_copy_(0, ids, pages)

    def save(self, blocks: list[int]) -> None:
        for ids in upload(blocks, self._device, np.int64).split(self._blocks_at_once):
            own = torch.cat([tensor.index_select(0, ids) for tensor in self._pool], dim=1)
            whole = self._shard.all_gather(own, own.shape[1] * self._shard.size)
            if self._shard.rank:
                continue
            for block in whole.view(torch.uint8):
                # Each gets memory of its own, since the store keeps some far longer than others.
                host = torch.empty(block.shape, dtype=torch.uint8, pin_memory=block.is_cuda)
                self._saved.append(host.copy_(block, non_blocking=True).numpy())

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
