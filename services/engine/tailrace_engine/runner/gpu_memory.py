"""What a GPU can do, and how much of its memory is left for the KV pool."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from tailrace_engine.messages import Sampling
from tailrace_engine.models.base import Model
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.plan import Chunk, NewRequest, StepPlan
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_engine.settings import EngineSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.settings import MAX_LOGPROBS

GIB = 2**30
MARGIN_BYTES = 256 << 20  # for fragmentation
LEAST_CAPABILITY = {torch.bfloat16: (8, 0), torch.float8_e4m3fn: (8, 9)}
COSTLIEST = Sampling(
    1, temperature=1, top_p=0.9, frequency_penalty=1, allowed_token_ids=(0,), logprobs=MAX_LOGPROBS
)


def check_count(wanted: int) -> None:
    if wanted > (count := torch.cuda.device_count()):
        raise StartupError(
            f"--tensor-parallel-size {wanted} needs as many GPUs, and {count} can be seen: "
            "lower it, or check CUDA_VISIBLE_DEVICES"
        )


def check_dtype(flag: str, dtype: torch.dtype) -> None:
    has, needs = torch.cuda.get_device_capability(), LEAST_CAPABILITY.get(dtype, (0, 0))
    if has < needs:
        raise StartupError(
            f"{dtype} needs compute capability {needs[0]}.{needs[1]}, and "
            f"{torch.cuda.get_device_name()} has {has[0]}.{has[1]}: use {flag} float16"
        )


def out_of_memory() -> StartupError:
    free, total = torch.cuda.mem_get_info()
    own = torch.cuda.memory_reserved()
    return StartupError(
        f"the GPU's {total / GIB:.1f} GiB ran out, with {(total - free - own) / GIB:.1f} in other "
        "hands: use --quantization int8, raise --tensor-parallel-size, or lower "
        "--max-num-batched-tokens or --kv-cache-memory-bytes"
    )


def worst_step(limits: SchedulerConfig, max_model_len: int) -> StepPlan:
    """As many tokens and as many logits as a step can have, at the context's end."""
    count = min(limits.max_num_seqs, limits.max_num_batched_tokens)
    size = min(max_model_len - 1, limits.max_num_batched_tokens // count)
    extra = min(max_model_len - 1 - size, limits.max_num_batched_tokens - size * count)
    sizes = [size + extra] + [size] * (count - 1)
    return StepPlan(
        [NewRequest(row, [0], 1, COSTLIEST) for row in range(count)],
        chunks=[Chunk(row, max_model_len - 1 - n, n, 1) for row, n in enumerate(sizes)],
    )


def measure_pool(
    model: Model,
    make_runner: Callable[[SchedulerConfig, int], ModelRunner],
    limits: SchedulerConfig,
    settings: EngineSettings,
    free_at_start: int,
) -> int:
    """The bytes that are left after a worst step, with graphs, on the tightest rank."""
    runner = make_runner(replace(limits, num_blocks=1), model.max_positions)
    plan = worst_step(limits, model.max_positions)
    runner.sample(plan, runner.forward(plan), {})()
    free, total = torch.cuda.mem_get_info()  # torch still holds all that the step took
    del runner
    gc.collect()
    torch.cuda.empty_cache()

    used, share = free_at_start - free, settings.gpu_memory_utilization
    left = model.shard.least(min(int(share * total) - used, free - MARGIN_BYTES), model.ops.device)
    if left <= 0:
        raise StartupError(
            f"the model and one step take {used / GIB:.1f} GiB, and --gpu-memory-utilization "
            f"{share} allows {min(share * total, free_at_start) / GIB:.1f} of {total / GIB:.1f}: "
            "raise it, use --quantization int8, or raise --tensor-parallel-size"
        )
    return left
