"""Replays the forward pass of small batches as CUDA graphs, padded to a few sizes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tailrace_kernels.ops import Batch

MAX_GRAPH_TOKENS = 256


def bucket(count: int) -> int:
    """Return the size of the graph that runs `count` tokens, or `count` if none is large enough."""
    if count > MAX_GRAPH_TOKENS:
        return count
    if count <= 8:
        return 1 << (count - 1).bit_length()
    return count + -count % 8


class Graphs:
    """One CUDA graph for each bucket. Larger batches run eagerly.

    Attention finds the requests' boundaries on the device, so a graph serves prefill as well as
    decode. Without CUDA nothing is captured, but batches are still padded and the result still has
    a fixed address, so that tests can check both.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._forward = forward
        self._batch = batch
        self._replays: dict[int, Callable[[], object]] = {}
        max_tokens = min(MAX_GRAPH_TOKENS, len(batch.token_ids))
        sizes = {bucket(count) for count in range(1, max_tokens + 1)}
        example = forward(batch.first(1))
        self._out = example.new_empty(max(sizes), example.shape[1])
        pool = torch.cuda.graph_pool_handle() if example.is_cuda else None
        # The largest graph comes first, so that the others fit in the memory that it frees.
        for size in sorted(sizes, reverse=True):
            run = partial(self._run, size)
            if pool is None:
                self._replays[size] = run
                continue
            run()  # a warm-up, because compiling and cuBLAS's set-up cannot be captured
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool):
                run()
            self._replays[size] = graph.replay

    def __call__(self, count: int) -> Tensor:
        replay = self._replays.get(bucket(count))
        if replay is None:
            return self._forward(self._batch.first(count))
        replay()
        return self._out[:count]

    def _run(self, size: int) -> None:
        self._out[:size] = self._forward(self._batch.first(size))
