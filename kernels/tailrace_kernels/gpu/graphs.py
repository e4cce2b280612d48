"""Replays the forward pass of all but large batches as CUDA graphs, padded to a few sizes."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from tailrace_kernels.gpu.launch import next_power_of_2
from tailrace_kernels.ops import Batch

# Up to each size, batches are padded to a multiple of so many tokens.
SPACINGS = {256: 8, 512: 32, 1024: 64}
MAX_GRAPH_TOKENS = max(SPACINGS)

Pass = Callable[[], object]


def bucket(count: int) -> int:
    """Return the size of the graph that runs `count` tokens, or `count` if none is large enough."""
    if count <= 8:
        return next_power_of_2(count)
    for largest, spacing in SPACINGS.items():
        if count <= largest:
            return count + -count % spacing
    return count


class Graphs:
    """One CUDA graph for each bucket. Larger batches run eagerly.

    Kernels find a step's requests in its work lists, so a graph serves prefill as well as decode.
    """

    def __init__(self, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._forward = forward
        self._batch = batch
        max_tokens = min(MAX_GRAPH_TOKENS, len(batch.token_ids))
        sizes = {bucket(count) for count in range(1, max_tokens + 1)}
        example = forward(batch.first(1))
        self._out = example.new_empty(max(sizes), example.shape[1])
        # The largest graph comes first, so that the others fit in the memory that it frees.
        passes = {size: partial(self._run, size) for size in sorted(sizes, reverse=True)}
        self._replays = record(passes, example.device)

    def __call__(self, count: int) -> Tensor:
        replay = self._replays.get(bucket(count))
        if replay is None:
            return self._forward(self._batch.first(count))
        replay()
        return self._out[:count]

    def _run(self, size: int) -> None:
        self._out[:size] = self._forward(self._batch.first(size))


def record(passes: Mapping[int, Pass], device: torch.device) -> dict[int, Pass]:
    """Return a function that replays each pass. Without CUDA, that is the pass itself."""
    if device.type != "cuda":
        return dict(passes)
    pool = torch.cuda.graph_pool_handle()
    replays: dict[int, Pass] = {}
    for size, run in passes.items():
        run()  # a warm-up, because compiling and cuBLAS's set-up cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            run()
        replays[size] = graph.replay
    return replays
