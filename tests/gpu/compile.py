"""`python -m tests.gpu.compile` compiles every kernel for three GPU architectures, with no GPU.

A real ModelRunner runs on torch's meta device, where reading a value or mixing in a host tensor
fails. Its kernel launches are intercepted, and each is compiled for the arguments that it had.
"""

from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from tailrace_engine.runner.gpu_memory import worst_step
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import LoraUpdate, Norm
from tests.gpu.shapes import config, random_model
from tests.support.engines import for_model

SHARED_MEMORY_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # by architecture
FIRST_ARCH_WITH_FP8 = 89
TENSOR_CORE_KERNELS = {"attend", "grouped_matmul", "lora_expand", "lora_shrink", "matmul"}
OTHER_KERNELS = {
    "activate",
    "add_norm",
    "combine",
    "conv",
    "merge_spans",
    "pointwise",
    "recurrence",
    "rope_and_cache",
    "route",
    "sample",
}
MAX_MODEL_LEN = 8192
# These sizes give the same kernel variants as Llama-3-8B's, and are much quicker to quantize.
SMALL_MATRICES = {"num_hidden_layers": 1, "vocab_size": 8192, "intermediate_size": 1024}
# Each has the head sizes of its family's real models.
OTHER_FAMILIES = [
    {"kind": "qwen3_5_moe_text", "layer_types": ["linear_attention"], "num_experts": 8},
    {"kind": "gemma4_text", "layer_types": ["full_attention"], "hidden_size_per_layer_input": 0},
    {"kind": "gpt_oss", "num_local_experts": 8, "max_position_embeddings": 2**17, "bits": 4},
    {"kind": "granitemoehybrid", "num_local_experts": 0},
    {"kind": "deepseek_v3", "first_k_dense_replace": 0, "n_routed_experts": 16},
]
META = torch.device("meta")


class Launch(NamedTuple):
    source: ASTSource
    options: dict
    uses_fp8: bool


launches = {}  # one for each kernel variant


def record_launch(kernel, *positional, grid, warmup, **named):
    """Stand in for JITFunction.run, and specialize the kernel as it would."""
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    arguments = dict(zip(kernel.arg_names, positional, strict=False)) | named
    signature = {}
    constants = {}
    attributes = {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
            continue
        signature[parameter.name] = mangle_type(value)
        if torch.is_tensor(value):
            assert value.is_meta, parameter.name
            assert value[:1].is_contiguous(), parameter.name
        is_aligned_int = type(value) is int and value % 16 == 0 and not parameter.do_not_specialize
        if torch.is_tensor(value) or is_aligned_int:
            attributes[index,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    uses_fp8 = any("fp8" in kind for kind in signature.values())
    launches[repr((kernel, signature, constants, options))] = Launch(source, options, uses_fp8)


def run_model(
    dtype, *, kv_dtype=None, bits=None, deterministic=False, step_sizes=(2, 1024), **shape
):
    """A small step and a large one pick different tiles."""
    ops = TritonOps(META, deterministic=deterministic)
    model = random_model(ops, dtype, config(**SMALL_MATRICES | shape), bits)
    for tokens in step_sizes:
        scheduler_config = SchedulerConfig(
            num_blocks=64, block_size=16, max_num_seqs=2, max_num_batched_tokens=tokens
        )
        scheduler_config = for_model(scheduler_config, model, kv_dtype or dtype)
        runner = ModelRunner(model, scheduler_config, MAX_MODEL_LEN, kv_dtype or dtype, eager=True)
        plan = worst_step(scheduler_config, MAX_MODEL_LEN)
        plan.prompt_logprobs = {0: range(plan.chunks[0].start, MAX_MODEL_LEN - 1)}
        runner.sample(plan, runner.forward(plan), {1: bytes(model.vocab_size // 8)})


def run_other_ops(dtype):
    """Launch what those models lack: a LayerNorm, a bias, GELU and LoRA."""
    ops = TritonOps(META)
    x = torch.empty(2, 768, dtype=dtype, device=META)
    vector = torch.empty(768, device=META)
    ops.norm(x, Norm(vector, 1e-5, bias=vector), add=x)
    weight = ops.pack(x.new_empty(768, 768), bias=vector, activation="gelu", bits=8)
    update = LoraUpdate(adapter=1, a=torch.zeros(16, 768), b=torch.zeros(768, 16))
    rows = torch.empty(2, dtype=torch.int32, device=META)
    ops.linear(x, ops.pack_lora(weight, [update]), Batch(rows, rows, rows, adapters=rows))


def record_all_launches():
    JITFunction.run = record_launch
    for dtype in torch.float16, torch.bfloat16:
        run_model(dtype, deterministic=True)
        run_model(dtype, bits=8, head_dim=64)
        run_model(dtype, bits=4, head_dim=256, kind="qwen3")
        run_model(dtype, kv_dtype=torch.float8_e4m3fn)
        run_other_ops(dtype)
    for shape in OTHER_FAMILIES:
        run_model(torch.bfloat16, step_sizes=[2], **shape)
    names = {launch.source.name for launch in launches.values()}
    assert names == TENSOR_CORE_KERNELS | OTHER_KERNELS


def compile_for(arch):
    has_fp8 = arch >= FIRST_ARCH_WITH_FP8
    supported = [launch for launch in launches.values() if has_fp8 or not launch.uses_fp8]
    for source, options, _ in supported:
        built = triton.compile(source, GPUTarget("cuda", arch, 32), options)
        assert built.metadata.shared <= SHARED_MEMORY_BYTES[arch], (source.name, source.constants)
        if source.name in TENSOR_CORE_KERNELS:
            assert "mma" in built.asm["ptx"], (source.name, source.constants)
    print(f"{len(supported)} kernels compiled for sm_{arch}")


if __name__ == "__main__":
    record_all_launches()
    for arch in SHARED_MEMORY_BYTES:
        compile_for(arch)
