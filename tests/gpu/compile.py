"""`python -m tests.gpu.compile ARCH` builds every kernel for a card that is not there.

A real runner works on torch's meta device, where reading a value or mixing in a host tensor fails.
Its launches are caught and compiled with the arguments that they had.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from tailrace_engine.runner.gpu_memory import worst_step
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import SchedulerConfig
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.ops import Batch, LoraUpdate, Norm
from tests.gpu.shapes import config, random_model
from tests.support.engines import with_windows

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
KERNELS = {
    "activate",
    "add_norm",
    "attend",
    "gather_spans",
    "lora_expand",
    "lora_shrink",
    "matmul",
    "rope_and_cache",
    "sample",
}
META = torch.device("meta")
launches = {}


def catch(kernel, *values, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, values, strict=False)) | named
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        value = given[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        signature[parameter.name] = mangle_type(value)
        assert not torch.is_tensor(value) or (value.is_meta and value.is_contiguous()), (
            parameter.name
        )
        if torch.is_tensor(value) or (
            value % 16 == 0 and not parameter.do_not_specialize and type(value) is int
        ):
            aligned[index,] = [["tt.divisibility", 16]]
    launches[repr((kernel, signature, constants, options))] = (
        ASTSource(kernel, signature, constants, aligned),
        options,
    )


def run(dtype, kv_dtype=None, bits=None, deterministic=False, **shape):
    ops = TritonOps(META, deterministic=deterministic)
    model = random_model(ops, dtype, config(num_hidden_layers=1, **shape), bits)
    for tokens in 2, 1024:
        limits = with_windows(SchedulerConfig(64, 16, 2, tokens), model)
        runner, plan = (
            ModelRunner(model, limits, 8192, kv_dtype or dtype, eager=True),
            worst_step(limits, 8192),
        )
        plan.prompt_logprobs = {0: range(plan.chunks[0].start, 8191)}
        runner.sample(plan, runner.forward(plan), {1: bytes(model.vocab_size // 8)})


def main(arch):
    JITFunction.run = catch
    for dtype in torch.float16, torch.bfloat16:
        run(dtype, deterministic=True)
        run(dtype, bits=8, head_dim=64)
        run(dtype, bits=4, head_dim=256, kind="qwen3")
        if arch >= 89:
            run(dtype, torch.float8_e4m3fn)
        ops, x = TritonOps(META), torch.empty(2, 768, dtype=dtype, device=META)
        ops.norm(x, Norm(x[0].float(), 1e-5, x[0].float()), x)
        ops.linear(x, ops.pack(x, x[:, 0], "gelu", 8))
        rows = torch.empty(2, dtype=torch.int32, device=META)
        update = LoraUpdate(1, a=torch.zeros(16, 768), b=torch.zeros(768, 16))
        adapted = ops.pack_lora(ops.pack(x.new_empty(768, 768)), [update])
        ops.linear(x, adapted, Batch(rows, rows, rows, adapters=rows))
    assert {source.name for source, _ in launches.values()} == KERNELS
    for source, options in launches.values():
        built = triton.compile(source, GPUTarget("cuda", arch, 32), options)
        assert built.metadata.shared <= SHARED_BYTES[arch], (source.name, source.constants)
        assert "mma" in built.asm["ptx"] or source.name not in (
            "attend",
            "lora_expand",
            "lora_shrink",
            "matmul",
        )
    print(f"{len(launches)} kernels compiled for sm_{arch}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
