"""Stage 1: each kernel against the reference, at real shapes, by the worst row's relative norm."""

import random
from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np
import torch

from tailrace_kernels.gpu.libraries import LIBRARIES
from tailrace_kernels.ops import BackendError, dtype_name
from tailrace_kernels.reference import ReferenceOps
from tests.gpu import formats, odd_shapes
from tests.gpu.target import FP8, TOLERANCES, SkippedError, assert_close
from tests.gpu.workloads import (
    ATTENTION_LAYERS,
    AttentionWork,
    ExpertWork,
    ProductWork,
    RecurrenceWork,
    attention_layer,
)
from tests.kernels.cases import random_sampling_inputs
from tests.kernels.formats import FORMATS
from tests.kernels.layer_cases import moved

DTYPES = torch.bfloat16, torch.float16
QUANTIZATIONS = {"plain": None, "int8": 8, "int4": 4}
# Each step is a list of (start, size). The tiny ones still reach several spans.
ATTENTION_STEPS = [
    [(32767, 1)],
    [(32760, 5), *[(41 * index, 1) for index in range(16)]],
    [(0, 700), (32700, 45), (4090, 1), (511, 130), (0, 1)],
]
TINY_ATTENTION_STEPS = [[(1100, 1), (0, 1)], [(0, 19), (1020, 18), (130, 3)]]


@contextmanager
def poisoned_outputs():
    """Fill new tensors with NaN, or reused memory could hide a missing write."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def compare(works, *all_ops, tolerance=None):
    errors = []
    for work in works:
        for ops in all_ops:
            run = work.bind(ops)
            with poisoned_outputs():
                got = run()
            allowed = tolerance or TOLERANCES[work.dtype]
            errors.append(assert_close(got, work.expected, allowed, by_row=True))
    return {"error": max(errors)}


def both_modes(target):
    return target.ops(), target.ops(deterministic=True)


def attention_works(target, kind, dtype, kv_dtype=None):
    layer = attention_layer(target, kind)
    for chunks in target.pick(ATTENTION_STEPS, TINY_ATTENTION_STEPS):
        yield AttentionWork(target, dtype, layer, chunks, kv_dtype)


def check_attention(target, kind, dtype, kv_dtype=None):
    if kv_dtype == FP8:
        target.require_fp8()
    return compare(attention_works(target, kind, dtype, kv_dtype), *both_modes(target))


def check_library(target, name, kind):
    ops = target.library_ops(name)
    try:
        return compare(attention_works(target, kind, torch.bfloat16), ops)
    except BackendError as error:
        raise SkippedError(str(error)) from error


def check_product(target, dtype, bits):
    """Llama 3's down projection. Each number of tokens takes another path."""
    shape = target.pick((4096, 14336), (80, 1100))
    work = ProductWork(target, dtype, 300, *shape, bits)
    errors = []
    for ops in both_modes(target):
        matrix = ops.pack(work.rounded)
        for tokens in target.pick([1, 16, 17, 128, 300], [3, 20, 129]):
            with poisoned_outputs():
                got = ops.linear(work.x[:tokens], matrix)
            errors.append(assert_close(got, work.expected[:tokens], TOLERANCES[dtype], by_row=True))
    return {"error": max(errors)}


def check_lora(target, dtype):
    shape = target.pick((6144, 4096), (140, 300))
    works = [ProductWork(target, dtype, tokens, *shape, ranks=(8, 64)) for tokens in (1, 70)]
    return compare(works, target.ops())


def check_experts(target, dtype, bits):
    """Qwen3's expert shape. The result is rounded three times on its way."""
    shape = target.pick((32, 8, 2048, 768), (4, 2, 160, 48))
    counts = target.pick([3, 300], [2, 34])
    works = (ExpertWork(target, dtype, tokens, *shape, bits) for tokens in counts)
    return compare(works, *both_modes(target), tolerance=1.5 * TOLERANCES[dtype])


def check_recurrence(target, dtype, *, is_delta):
    chunks = target.pick([(0, 1), (9, 1), (0, 1000), (70, 6), (5, 33)], [(9, 1), (0, 2), (5, 35)])
    work = RecurrenceWork(target, dtype, chunks, is_delta=is_delta)
    stepwise = compare([work], target.ops(deterministic=True))
    tiled = compare([work], target.ops(), tolerance=odd_shapes.TILED_RECURRENCE_TOLERANCE)
    return {"error": stepwise["error"], "tiled error": tiled["error"]}


def check_sampler(target):
    """Only a near tie could give another token, and these seeds have none."""
    count, vocab_size = target.pick((64, 128256), (12, 9000))
    logits, *others = random_sampling_inputs(random.Random(0), count, vocab_size)
    allowed = np.random.default_rng(0).integers(256, size=(count // 2, vocab_size // 8), dtype="u1")
    tokens = []
    masked = []
    for ops in target.ops(), ReferenceOps():
        own_logits = logits.to(ops.device, copy=True)
        ops.mask(own_logits, range(0, count, 2), allowed)
        masked.append(own_logits.cpu())
        tokens.append(
            ops.sample(own_logits, *(moved(each, ops.device) for each in others)).tolist()
        )
    assert torch.equal(*masked), "the masks ban other tokens than the reference's"
    assert tokens[0] == tokens[1], f"the tokens are {tokens[0]}, not {tokens[1]}"


def cases(target):
    for dtype in DTYPES:
        name = dtype_name(dtype)
        for kind in ATTENTION_LAYERS:
            yield f"attention {kind} {name}", partial(check_attention, target, kind, dtype)
        for kind, bits in QUANTIZATIONS.items():
            yield f"product {kind} {name}", partial(check_product, target, dtype, bits)
            yield f"experts {kind} {name}", partial(check_experts, target, dtype, bits)
        for kind in FORMATS:
            yield f"format {kind} {name}", partial(formats.check_format, target, dtype, kind)
        yield f"mixed experts {name}", partial(formats.check_mixed_experts, target, dtype)
        yield f"lora {name}", partial(check_lora, target, dtype)
        yield f"delta rule {name}", partial(check_recurrence, target, dtype, is_delta=True)
        yield f"mamba2 {name}", partial(check_recurrence, target, dtype, is_delta=False)
    for kind, dtype in ("128", DTYPES[0]), ("128", DTYPES[1]), ("latent", DTYPES[0]):
        name = f"attention {kind} {dtype_name(dtype)} fp8"
        yield name, partial(check_attention, target, kind, dtype, FP8)
    yield "sampler", partial(check_sampler, target)
    for check, seed in product(odd_shapes.CHECKS, range(3)):
        name = f"odd shapes {check.__name__.removeprefix('check_')} {seed}"
        yield name, partial(check, target, (*DTYPES, torch.float32)[seed], seed)
    # These come last, because a library may compile for minutes.
    for name, kind in product(LIBRARIES, ["128", "256"]):
        yield f"library {name} {kind}", partial(check_library, target, name, kind)
