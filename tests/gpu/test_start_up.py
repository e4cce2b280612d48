"""A GPU that cannot serve ends start-up with one line, and one that can is filled."""

from types import SimpleNamespace

import pytest
import torch

from tailrace_engine.core import build
from tailrace_engine.layers.shard import Shard
from tailrace_engine.models.loader import load_model
from tailrace_engine.runner import gpu_memory
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.runner.warm_up import worst_step
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.settings import EngineSettings, MemoryShare
from tailrace_kernels.cpu import CpuOps
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import find

GIB = 2**30


@pytest.fixture
def card(monkeypatch):
    """Make torch report one A100 with 16 GiB, of which 6 GiB are in use. Tests may change it."""
    properties = SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108)
    monkeypatch.delenv("TRITON_INTERPRET")
    for name, answer in {
        "is_available": True,
        "set_device": None,
        "device_count": 1,
        "get_device_properties": properties,
        "mem_get_info": (10 * GIB, 16 * GIB),
        "memory_reserved": GIB,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    return properties


def refusal(model, **settings):
    with pytest.raises(StartupError) as raised:
        build.build_runner(find(model), EngineSettings(threads=1, **settings), Shard())
    [line] = str(raised.value).splitlines()
    return line


def test_no_gpu(tiny, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert refusal(tiny, backend="triton").endswith("check the driver, or use --backend cpu")
    assert "FLASHINFER needs a GPU" in refusal(tiny, attention_backend="FLASHINFER")


@pytest.mark.parametrize("dtype", ["auto", "float16"])
def test_too_old_a_card(tiny, card, dtype):
    vars(card).update(name="T4", major=7, minor=5)
    assert refusal(tiny, dtype=dtype) == (
        "the GPU back end needs compute capability 8.0, and T4 has 7.5: use an Ampere or newer "
        "card, or --backend cpu"
    )


def test_a_setting_that_the_gpu_cannot_meet_is_named(tiny, card):
    with pytest.raises(StartupError, match=r"--tensor-parallel-size 2 .* 1 can be seen"):
        gpu_memory.check_count(2)
    assert refusal(tiny, kv_cache_dtype="fp8") == (
        "--kv-cache-dtype fp8 needs compute capability 8.9, and A100 has 8.0: use auto"
    )
    assert "CUDNN needs torch 2.16, cuDNN 9.24" in refusal(tiny, attention_backend="CUDNN")
    with pytest.raises(StartupError, match="--deterministic needs --attention-backend TRITON_ATTN"):
        EngineSettings(deterministic=True, attention_backend="FLASH_ATTN")


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (torch.OutOfMemoryError("CUDA out of memory.\nMore"), "other programs use 5.0 of them"),
        (RuntimeError("CUDA error: out of memory\nMore"), "stop the programs that nvidia-smi"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "too little free memory"),
    ],
)
def test_too_little_memory(tiny, card, monkeypatch, error, advice):
    def fail(*_):
        raise error

    monkeypatch.setattr(build, "build_model", fail)
    assert advice in refusal(tiny)


def test_the_pool_gets_what_a_worst_step_leaves(card, tiny):
    model = load_model(find(tiny), CpuOps(1), max_model_len=64)
    limits = SchedulerConfig(1, 16, 7, 50)
    chunks = worst_step(limits, 64, drafts=2).chunks
    assert sum(chunk.size for chunk in chunks) == 50
    assert sum(chunk.num_logits for chunk in chunks) == 7 * 3

    def pool(share, *neighbours):
        def make(limits, length):
            return ModelRunner(model, limits, length, torch.float16)

        settings = EngineSettings(gpu_memory_utilization=share)
        return gpu_memory.measure_pool(model, make, limits, settings, 15 * GIB, *neighbours)

    assert (pool(0.5), pool(1)) == (3 * GIB, 10 * GIB - gpu_memory.MARGIN_BYTES)
    # An earlier model took 1 GiB of the 16, and a later one needs 1 GiB and a pool of its own.
    neighbours = MemoryShare(True, num_pools=2, num_later_pools=1, later_weight_bytes=GIB)
    assert pool(0.5, neighbours) == GIB // 2
    with pytest.raises(
        StartupError, match=r"take 5\.0 GiB.*--gpu-memory-utilization 0.25 allows 4"
    ):
        pool(0.25)
