"""Replays the forward pass of small batches, padded to a few sizes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tailrace_kernels.ops import Batch

MOST_TOKENS = 256


def bucket(count: int) -> int:
    if count > MOST_TOKENS:
        return count
    return 1 << (count - 1).bit_length() if count <= 8 else count + -count % 8


class Graphs:
    """Attention reads the batch's shape on the device, so a graph serves prefill chunks too.

    Without CUDA it pads, and keeps its result at one address, all the same.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._forward, self._batch = forward, batch
        most = min(MOST_TOKENS, len(batch.token_ids))
        self._replays: dict[int, Callable[[], object]] = {}
        one = forward(batch.first(1))
        self._out = one.new_empty(bucket(most), one.shape[1])
        pool = torch.cuda.graph_pool_handle() if one.is_cuda else None
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for size in sorted({bucket(count) for count in range(1, most + 1)}, reverse=True):
            self._replays[size] = run = partial(self._run, size)
            if pool:
                run()  # compiling and cuBLAS's set-up cannot be captured
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool):
                    run()
                self._replays[size] = graph.replay

    def __call__(self, count: int) -> Tensor:
        if replay := self._replays.get(bucket(count)):
            replay()
            return self._out[:count]
        return self._forward(self._batch.first(count))

    def _run(self, size: int) -> None:
        self._out[:size] = self._forward(self._batch.first(size))
