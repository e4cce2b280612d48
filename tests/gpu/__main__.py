"""`make gpu-check`. It needs torch, triton and transformers, and no network."""

import sys
import tempfile
from pathlib import Path

import torch

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.reference import ReferenceOps
from tests.gpu import engine, kernels, shapes, speed
from tests.support.checkpoints import find, save


def check_engine(device, dtype, folder):
    for family in (
        "qwen3",
        "mistral",
        "gpt2",
        "qwen3.5-moe",
        "gemma4-shared-kv",
        "granite4",
        "deepseek-v3",
    ):
        model, ops = save(folder / family, family), TritonOps(device, deterministic=True)
        assert engine.traffic(model, TritonOps(device), 12) == engine.traffic(
            model, ReferenceOps(), 12
        )
        plain = engine.traffic(model, ops, 40, dtype=dtype)
        assert engine.traffic(model, ops, 40, dtype=dtype, overlap=1, eager=False) == plain
        print(f"{family}: the reference's tokens; graphs and overlap give the eager ones")


def check_steps_never_wait(folder):
    core, info = build_core(find(folder / "qwen3"), EngineSettings(gpu_memory_utilization=0.3))
    core.scheduler.add(
        AddRequest(
            0, [1] * 40, Sampling(9, 2, 1, logprobs=1, prompt_logprobs=1, presence_penalty=1)
        )
    )
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(3):
        plan = core.scheduler.schedule().plan
        core.runner.sample(plan, core.runner.forward(plan), {})
    torch.cuda.set_sync_debug_mode("default")
    print(f"no step waits for the device; the measured pool has {info.kv_cache_bytes:,} bytes")


def main():
    if not torch.cuda.is_available():
        sys.exit("gpu-check: torch sees no CUDA device")
    device, capability = torch.device("cuda"), torch.cuda.get_device_capability()
    dtypes = [torch.float32, torch.float16, torch.bfloat16][: 2 + (capability >= (8, 0))]
    print(torch.cuda.get_device_name())
    for check in kernels.CHECKS:
        if check is not kernels.check_fp8_attention or capability >= (8, 9):
            for seed in range(15):
                torch.manual_seed(seed)
                check(device, dtypes[seed // 5 % len(dtypes)], seed)
            print(f"{check.__name__}: as the reference")
    with tempfile.TemporaryDirectory() as scratch:
        check_engine(device, dtypes[-1], Path(scratch))
        check_steps_never_wait(Path(scratch))

    torch.cuda.empty_cache()
    speed.limits(device, dtypes[-1], 16384)
    for sizes in (1, 8192, 1), (8, 8192, 1), (128, 2048, 1), (1, 4096, 4096):
        speed.attention(device, dtypes[-1], *sizes)
    torch.cuda.empty_cache()
    layers = max(1, min(32, int((torch.cuda.mem_get_info()[0] - 6e9) / 0.55e9)))
    print(f"Llama-3-8B's shape, with {layers} of its 32 layers")
    speed.throughput(device, dtypes[-1], shapes.config(num_hidden_layers=layers), (1, 16, 64), 128)


if __name__ == "__main__":
    main()
