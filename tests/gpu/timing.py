"""Times ops on data that does not fit in the L2 cache, and measures the card's limits."""

import statistics
import time
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.nn import functional

from tailrace_kernels.gpu import graphs
from tailrace_kernels.gpu.launch import cdiv

REPEATS = 9
TIMES_THE_CACHE = 3
MAX_COPIES = 48
MIN_RUNS_PER_GRAPH = 8  # as in a model, many runs share the cost of starting a graph


def replay_seconds(target, runs):
    """Return the median time of one of `runs`. They are one graph, so Python's time is left out."""
    if not target.is_rehearsal:
        runs = runs * cdiv(MIN_RUNS_PER_GRAPH, len(runs))

    def run_all():
        for run in runs:
            run()

    replay = graphs.record({0: run_all}, target.device)[0]
    if target.is_rehearsal:
        began = time.perf_counter()
        replay()
        return (time.perf_counter() - began) / len(runs)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    times = [events[index].elapsed_time(events[index + 1]) for index in range(REPEATS)]
    return statistics.median(times) / 1000 / len(runs)


def beyond_the_cache(target, make_work):
    """Return so many workloads that none of them is still cached when its turn comes again."""
    works = [make_work()]
    cache_bytes = 0
    if not target.is_rehearsal:
        cache_bytes = torch.cuda.get_device_properties(target.device).L2_cache_size
    while len(works) * works[0].num_bytes < TIMES_THE_CACHE * cache_bytes:
        assert len(works) < MAX_COPIES, "the workload is too small to time outside the cache"
        works.append(make_work())
    return works


class Limits(NamedTuple):
    bytes_per_second: float
    operations_per_second: float

    def shares(self, work, seconds):
        bandwidth = work.num_bytes / seconds / self.bytes_per_second
        arithmetic = work.num_operations / seconds / self.operations_per_second
        return {
            "microseconds": seconds * 1e6,
            "share of bandwidth": bandwidth,
            "share of arithmetic": arithmetic,
            "limit": "bandwidth" if bandwidth >= arithmetic else "arithmetic",
            "share": max(bandwidth, arithmetic),
        }


@cache
def measure_limits(target):
    """Bandwidth is the best of three ways to stream memory. Arithmetic is cuBLAS's, in bfloat16."""
    side = target.pick(8192, 64)
    matrices = torch.randn(8, side, side, dtype=torch.bfloat16, device=target.device)
    sources, copies = matrices.chunk(2)
    streams = [
        partial(torch.neg, sources, out=copies),  # half of the bytes are read, and half written
        matrices.sum,
        partial(functional.linear, sources[0, :1], matrices.flatten(0, 1)),
    ]
    stream = min(replay_seconds(target, [each]) for each in streams)
    product = replay_seconds(target, [lambda: sources[0] @ sources[1]])
    return Limits(matrices.nbytes / stream, 2 * side**3 / product)
