"""Whether there are enough GPUs, and how much of their memory is left for the KV pool."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from tailrace_engine.models.base import Model
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.runner.warm_up import run_step, worst_step
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.settings import ALL_MEMORY, EngineSettings, MemoryShare
from tailrace_shared.errors import StartupError, first_line

GIB = 2**30
MARGIN_BYTES = 256 << 20  # for fragmentation


def check_count(wanted: int) -> None:
    count = torch.cuda.device_count()
    if wanted > count:
        raise StartupError(
            f"--tensor-parallel-size {wanted} needs as many GPUs, and {count} can be seen: "
            "lower it, or check CUDA_VISIBLE_DEVICES"
        )


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        free, total = torch.cuda.mem_get_info()
        used_by_others = total - free - torch.cuda.memory_reserved()
        raise StartupError(
            f"the GPU's {total / GIB:.1f} GiB ran out, and other programs use "
            f"{used_by_others / GIB:.1f} of them: use --quantization int8, raise "
            "--tensor-parallel-size, or lower --max-num-batched-tokens or --kv-cache-memory-bytes"
        ) from error
    except RuntimeError as error:
        # CUDA's context, its graphs and cuBLAS get their memory without torch's allocator.
        if not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        raise StartupError(
            f"the GPU has too little free memory ({first_line(error)}): stop the programs that "
            "nvidia-smi lists, or choose another card with CUDA_VISIBLE_DEVICES"
        ) from error


def measure_pool(
    model: Model,
    make_runner: Callable[[SchedulerConfig, int], ModelRunner],
    config: SchedulerConfig,
    settings: EngineSettings,
    free_at_start: int,
    neighbours: MemoryShare = ALL_MEMORY,
) -> int:
    """Capture the graphs, run the worst step, and return the bytes left on the fullest rank."""
    runner = make_runner(replace(config, num_blocks=1), model.max_positions)
    run_step(runner, worst_step(config, model.max_positions, drafts=settings.max_draft_tokens))
    free, total = torch.cuda.mem_get_info()  # torch still holds all that the step took
    del runner
    gc.collect()
    torch.cuda.empty_cache()

    # The other models of this server count as used, whether they are loaded yet or not.
    used = (total if neighbours.has_neighbours else free_at_start) - free
    share = settings.gpu_memory_utilization
    left_here = min(int(share * total) - used, free - MARGIN_BYTES)
    left_here -= neighbours.later_weight_bytes // model.shard.size
    own = left_here // (1 + neighbours.num_later_pools)
    left = model.shard.min_over_ranks(own, model.ops.device)
    if left <= 0:
        raise StartupError(
            f"the model and one step take {used / GIB:.1f} GiB, and --gpu-memory-utilization "
            f"{share} allows {min(share * total, free_at_start) / GIB:.1f} of {total / GIB:.1f}: "
            "raise it, use --quantization int8, or raise --tensor-parallel-size"
        )
    return left
