"""Tests of the GPU path that can run on a CPU. conftest.py turns Triton's interpreter on."""

import os
import subprocess
import sys

import pytest
import torch

from tailrace_engine.models.loader import load_model
from tailrace_engine.runner import gpu_memory
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.cpu import CpuOps
from tailrace_kernels.gpu import graphs
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.reference import ReferenceOps
from tailrace_shared.errors import StartupError
from tests.gpu import engine, kernels, shapes, speed
from tests.support.checkpoints import find, save
from tests.support.engines import all_logits
from tests.support.families import SHAPE

CPU = torch.device("cpu")
GIB = 2**30
NUM_SEEDS = {kernels.check_fp8_attention: 1, kernels.check_attention: 7, kernels.check_linear: 6}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def checks_and_seeds():
    for check in kernels.CHECKS:
        for seed in range(NUM_SEEDS.get(check, 5)):
            yield check, seed


@pytest.mark.parametrize(("check", "seed"), list(checks_and_seeds()))
def test_kernels_match_the_reference(check, seed):
    torch.manual_seed(seed)
    # bfloat16 is left out, because the interpreter's bfloat16 products are wrong.
    check(CPU, torch.float32 if seed % 2 else torch.float16, seed)


def test_the_engine_gives_the_references_tokens(tmp_path):
    got = engine.traffic(save(tmp_path, "qwen3"), TritonOps(CPU), 5, overlap=1)
    assert got == engine.traffic(tmp_path, ReferenceOps(), 5)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-shared-kv", "deepseek-v3", "granite4"])
def test_a_family_gives_the_references_logits(tmp_path, family):
    checkpoint = find(save(tmp_path, family))
    tokens = [5, 200, 7, 31, 9]
    got = all_logits(load_model(checkpoint, TritonOps(CPU)), tokens, chunk=3, eager=True)
    want = all_logits(load_model(checkpoint, ReferenceOps()), tokens)
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


class PaddedOps(CpuOps):
    """The GPU's padding and fixed buffers, around the CPU kernels, which are quick here."""

    padded = TritonOps.padded
    capture = TritonOps.capture


@pytest.mark.parametrize("family", ["mistral", "gpt2", "qwen3.5-moe", "lfm2", "gemma4-shared-kv"])
def test_overlap_and_padded_buffers_give_the_plain_loops_tokens(tmp_path, family):
    plain = engine.traffic(save(tmp_path, family), CpuOps(1), 40)
    assert engine.traffic(tmp_path, PaddedOps(1), 40, overlap=1, eager=False) == plain


def test_batches_are_padded_to_a_few_sizes():
    assert [graphs.bucket(n) for n in (1, 2, 3, 8, 9, 250, 257)] == [1, 2, 4, 8, 16, 256, 257]


@pytest.mark.timeout(600)
def test_every_kernel_compiles_for_each_architecture():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # debug information only slows the compiler
    subprocess.run([sys.executable, "-m", "tests.gpu.compile"], env=env, check=True)


def test_the_speed_report_runs(capsys):
    speed.limits(CPU, torch.float32, side=64)
    speed.attention(CPU, torch.float32, requests=1, context=16, queries=1, repeats=1)
    shape = shapes.config(**SHAPE | {"num_hidden_layers": 1})
    speed.throughput(CPU, torch.float32, shape, batch_sizes=[1], length=2)
    assert "Transformers" in capsys.readouterr().out


@pytest.fixture
def fake_t4(monkeypatch):
    """Make torch report one T4 with 16 GiB, of which 6 GiB are in use."""
    for name, answer in {
        "device_count": 1,
        "get_device_capability": (7, 5),
        "get_device_name": "T4",
        "mem_get_info": (10 * GIB, 16 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


def test_a_setting_that_the_gpu_cannot_meet_is_named(fake_t4):
    with pytest.raises(StartupError, match=r"--tensor-parallel-size 2 .* 1 can be seen"):
        gpu_memory.check_count(2)
    with pytest.raises(
        StartupError, match=r"needs compute capability 8\.9.*7\.5.*--kv-cache-dtype"
    ):
        gpu_memory.check_dtype("--kv-cache-dtype", torch.float8_e4m3fn)
    gpu_memory.check_dtype("--dtype", torch.float16)


def test_the_pool_gets_what_a_worst_step_leaves(fake_t4, tiny):
    model, limits = (
        load_model(find(tiny), CpuOps(1), max_model_len=64),
        SchedulerConfig(1, 16, 7, 50),
    )
    assert sum(chunk.size for chunk in gpu_memory.worst_step(limits, 64).chunks) == 50

    def pool(share):
        def make(limits, length):
            return ModelRunner(model, limits, length, torch.float16)

        settings = EngineSettings(gpu_memory_utilization=share)
        return gpu_memory.measure_pool(model, make, limits, settings, free_at_start=15 * GIB)

    assert (pool(0.5), pool(1)) == (3 * GIB, 10 * GIB - gpu_memory.MARGIN_BYTES)
    with pytest.raises(
        StartupError, match=r"take 5\.0 GiB.*--gpu-memory-utilization 0.25 allows 4"
    ):
        pool(0.25)
