"""`python -m tests.gpu.compile ARCH` compiles the kernels with no GPU, and reads their code.

Real models run on torch's meta device, where reading a value or mixing in a host tensor fails.
It prints a line of JSON for each variant that they launch.
"""

import argparse
import json
import re
from collections import Counter
from dataclasses import replace

import torch

from tailrace_engine.image_spec import ImageSpec
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.runner.warm_up import worst_step
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.gpu.card import MIN_ARCH_FOR_FP8
from tailrace_kernels.gpu.kernels.quantized import Tables
from tailrace_kernels.gpu.tiles import TileTable
from tailrace_kernels.ops import Batch
from tailrace_kernels.params import LoraUpdate, Norm
from tests.gpu import offline
from tests.gpu.shapes import config, random_model
from tests.kernels.cases import rounded
from tests.support.engines import for_model

MAX_MODEL_LEN = 8192
# These sizes give the same kernel variants as Llama-3-8B's.
SMALL_MATRICES = {"num_hidden_layers": 1, "vocab_size": 8192, "intermediate_size": 1024}
# Each has the head sizes of its family's real models.
GEMMA2 = {"kind": "gemma2", "head_dim": 256}
GEMMA4 = {
    "kind": "gemma4_text",
    "layer_types": ["full_attention"],
    "hidden_size_per_layer_input": 0,
}
GEMMA4_IMAGES = {
    "kind": "gemma4_unified_text",
    "layer_types": ["full_attention"],
    "global_head_dim": 256,
    "use_bidirectional_attention": "vision",
}
QWEN3_VL = {"kind": "qwen3_vl_text", "tie_word_embeddings": False}
DEEPSEEK = {"kind": "deepseek_v3", "first_k_dense_replace": 0, "n_routed_experts": 16}
GPT_OSS = {"kind": "gpt_oss", "num_local_experts": 8, "max_position_embeddings": 2**17}
QWEN3_5 = {"kind": "qwen3_5_moe_text", "layer_types": ["linear_attention"], "num_experts": 8}
GRANITE4 = {"kind": "granitemoehybrid", "num_local_experts": 0, "mamba_d_state": 128}
META = torch.device("meta")


def run_model(
    ops, dtype=torch.bfloat16, *, kv_dtype=None, method=None, sizes=(2, 100), images=None, **shape
):
    """A small step and a larger one pick different tiles."""
    model = random_model(ops, dtype, config(**SMALL_MATRICES | shape), method)
    for tokens in sizes:
        limits = SchedulerConfig(64, block_size=16, max_num_seqs=2, max_num_batched_tokens=tokens)
        limits = for_model(replace(limits, images=images), model, kv_dtype or dtype)
        runner = ModelRunner(model, limits, MAX_MODEL_LEN, kv_dtype or dtype, eager=True)
        plan = worst_step(limits, MAX_MODEL_LEN)
        plan.prompt_logprobs = {0: range(plan.chunks[0].start, MAX_MODEL_LEN - 1)}
        runner.sample(plan, runner.forward(plan), {1: [bytes(model.vocab_size // 8)]})


def run_other_ops(ops):
    """Launch what those models lack: a LayerNorm, a bias, GELU, and LoRA of a rank to be padded."""
    x = torch.empty(200, 768, dtype=torch.bfloat16, device=META)
    vector = torch.empty(768, device=META)
    ops.norm(x, Norm(vector, 1e-5, bias=vector), add=x)
    weight = ops.pack(rounded(x.new_empty(768, 768), 8, ops), bias=vector, activation="gelu")
    update = LoraUpdate(adapter=1, a=torch.zeros(8, 768), b=torch.zeros(768, 8))
    rows = torch.empty(200, dtype=torch.int32, device=META)
    ops.linear(x, ops.pack_lora(weight, [update]), Batch(rows, rows, rows, adapters=rows))


def launch_everything(arch):
    tiles = TileTable.load(arch, multiprocessors=132)
    ops = TritonOps(META, tiles=tiles)
    run_model(ops, method="int8")
    run_model(ops, torch.float16, method="int4", num_hidden_layers=2)  # the last has 5 bits
    for shape in GEMMA2, GEMMA4, DEEPSEEK, QWEN3_5, GRANITE4:
        run_model(ops, **shape)
    run_model(ops, method="int4", **GPT_OSS)
    if arch >= MIN_ARCH_FOR_FP8:
        run_model(ops, kv_dtype=torch.float8_e4m3fn)
    run_other_ops(ops)
    images = ImageSpec(num_features=4096, has_mrope=True, max_joint_span=1)
    for shape in GEMMA4_IMAGES, QWEN3_VL:
        run_model(ops, sizes=[100], images=images, **shape)

    deterministic = TritonOps(META, tiles=tiles, deterministic=True)
    run_model(deterministic, sizes=[2], method="int4")
    for shape in GEMMA2, GEMMA4, DEEPSEEK:
        run_model(deterministic, sizes=[2], **shape)


def describe(kernel):
    resources = offline.resources(kernel)
    constants = {}
    for (index, *fields), value in kernel.src.constants.items():
        name = Tables._fields[fields[0]] if fields else kernel.src.fn.arg_names[index]
        constants[name] = getattr(value, "value", value)
    opcodes = offline.tensor_core_loop(kernel) if "mma" in kernel.asm["ptx"] else []
    return {
        "name": kernel.name,
        "constants": constants,
        "is_float32": kernel.src.signature.get("x") == "*fp32",
        "warps": kernel.metadata.num_warps,
        "registers": resources["REG"],
        "spilled_bytes": resources["STACK"],
        "shared_bytes": kernel.metadata.shared,
        "fuses_floats": kernel.metadata.enable_fp_fusion,
        "waits_for_inputs": "griddepcontrol.wait" in kernel.asm["ptx"],
        "starts_early": kernel.metadata.launch_pdl,
        "loop": Counter(opcode.split(".")[0] for opcode in opcodes),
        # How many groups of copies may still be on their way while the loop computes.
        "copies_in_flight": max(
            map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", kernel.asm["ptx"])), default=0
        ),
    }


class Samples:
    """Picks one variant of each kernel for each tile, head size and kind of weights or cache."""

    def __init__(self):
        self._seen = set()

    def __call__(self, name, arguments):
        if name == "attend":
            kind = [
                arguments[each] for each in ("DIM", "BLOCK_M", "FIXED_SPAN", "MASKS_ONLY_EDGES")
            ]
            kind += [arguments["cache"].itemsize, arguments["num_behind"] is None]
        elif name.endswith("matmul"):
            kind = [arguments[each] for each in ("BITS", "BLOCK_M", "BLOCK_N")]
        else:
            kind = [arguments.get(each) is None for each in ("beta", "rope_axes")]
        is_new = (name, *kind) not in self._seen
        self._seen.add((name, *kind))
        return is_new


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, help="For example 90, for sm_90.")
    parser.add_argument("--all", action="store_true", help="Compile every variant, not samples.")
    arguments = parser.parse_args()
    is_wanted = (lambda *_: True) if arguments.all else Samples()
    with offline.compiled_kernels(arguments.arch, META, is_wanted) as kernels:
        launch_everything(arguments.arch)
    for kernel in kernels.values():
        print(json.dumps(describe(kernel)))


if __name__ == "__main__":
    main()
