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
MIN_CAPABILITY = {torch.bfloat16: (8, 0), torch.float8_e4m3fn: (8, 9)}
COSTLIEST_SAMPLING = Sampling(
    max_tokens=1,
    temperature=1,
    top_p=0.9,
    frequency_penalty=1,
    repetition_penalty=1.1,
    allowed_token_ids=(0,),
    logprobs=MAX_LOGPROBS,
)


def check_count(wanted: int) -> None:
    count = torch.cuda.device_count()
    if wanted > count:
        raise StartupError(
            f"--tensor-parallel-size {wanted} needs as many GPUs, and {count} can be seen: "
            "lower it, or check CUDA_VISIBLE_DEVICES"
        )


def check_dtype(flag: str, dtype: torch.dtype) -> None:
    actual = torch.cuda.get_device_capability()
    needed = MIN_CAPABILITY.get(dtype, (0, 0))
    if actual < needed:
        raise StartupError(
            f"{dtype} needs compute capability {needed[0]}.{needed[1]}, and "
            f"{torch.cuda.get_device_name()} has {actual[0]}.{actual[1]}: use {flag} float16"
        )


def out_of_memory() -> StartupError:
    free, total = torch.cuda.mem_get_info()
    used_by_others = total - free - torch.cuda.memory_reserved()
    return StartupError(
        f"the GPU's {total / GIB:.1f} GiB ran out, and other programs use "
        f"{used_by_others / GIB:.1f} of them: use --quantization int8, raise "
        "--tensor-parallel-size, or lower --max-num-batched-tokens or --kv-cache-memory-bytes"
    )


def worst_step(config: SchedulerConfig, max_model_len: int) -> StepPlan:
    """Return a step with as many tokens and logits as it can have, at the end of the context."""
    budget = config.max_num_batched_tokens
    end = max_model_len - 1
    num_requests = min(config.max_num_seqs, budget)
    sizes = [min(end, budget // num_requests)] * num_requests
    sizes[0] = min(end, sizes[0] + budget - sum(sizes))
    plan = StepPlan()
    for row, size in enumerate(sizes):
        plan.new_requests.append(NewRequest(row, [0], 1, COSTLIEST_SAMPLING))
        plan.chunks.append(Chunk(row, start=end - size, size=size, num_logits=1))
    return plan


def measure_pool(
    model: Model,
    make_runner: Callable[[SchedulerConfig, int], ModelRunner],
    config: SchedulerConfig,
    settings: EngineSettings,
    free_at_start: int,
) -> int:
    """Capture the graphs, run the worst step, and return the bytes left on the fullest rank."""
    runner = make_runner(replace(config, num_blocks=1), model.max_positions)
    plan = worst_step(config, model.max_positions)
    runner.sample(plan, runner.forward(plan), {})()
    free, total = torch.cuda.mem_get_info()  # torch still holds all that the step took
    del runner
    gc.collect()
    torch.cuda.empty_cache()

    used = free_at_start - free
    share = settings.gpu_memory_utilization
    left_here = min(int(share * total) - used, free - MARGIN_BYTES)
    left = model.shard.min_over_ranks(left_here, model.ops.device)
    if left <= 0:
        raise StartupError(
            f"the model and one step take {used / GIB:.1f} GiB, and --gpu-memory-utilization "
            f"{share} allows {min(share * total, free_at_start) / GIB:.1f} of {total / GIB:.1f}: "
            "raise it, use --quantization int8, or raise --tensor-parallel-size"
        )
    return left
