"""The workloads that are timed, each with the tile that decides its speed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests.gpu.target import FP8
from tests.gpu.workloads import (
    AttentionWork,
    ExpertWork,
    FormatWork,
    ProductWork,
    RecurrenceWork,
    attention_layer,
)

DTYPE = torch.bfloat16
DECODE_ATTENTION_GOAL = 0.8
GOAL = 0.5  # of the card's nearer limit, for every other kernel


class Benchmark(NamedTuple):
    name: str
    tile: str | None  # None if cuBLAS does the work, or if no tile is tuned for it
    make_work: Callable
    goal: float = GOAL


def attention_benchmarks(target):
    def work(kind, chunks, kv_dtype=None):
        layer = attention_layer(target, kind)
        return partial(AttentionWork, target, DTYPE, layer, chunks, kv_dtype)

    long = (target.pick(32767, 300), 1)
    short = [(target.pick(511, 9), 1)] * target.pick(16, 1)
    many = [(target.pick(2047, 20), 1)] * target.pick(128, 2)
    prompt = [(0, target.pick(4096, 18))]
    continued = [target.pick((32000, 64), (140, 17))]
    decodes = {"1x32k": [long], "1x32k+16x512": [long, *short], "128x2k": many}
    for name, chunks in decodes.items():
        yield Benchmark(f"decode {name}", "decode_128", work("128", chunks), DECODE_ATTENTION_GOAL)
    if target.has_fp8:
        yield Benchmark("decode 128x2k fp8", "decode_128", work("128", many, FP8))
    yield Benchmark("prefill 4k", "prefill_128", work("128", prompt))
    yield Benchmark("prefill 64 after 32k", "prefill_128", work("128", continued))
    for kind in "256", "512", "latent":
        yield Benchmark(f"decode 128x2k {kind}", f"decode_{kind}", work(kind, many))
        chunks = [target.pick((8000, 512), (20, 17))]
        yield Benchmark(f"prefill 512 after 8k {kind}", f"prefill_{kind}", work(kind, chunks))


def product_benchmarks(target):
    """Llama 3's fused gate and up projections, and its down projection."""
    shapes = target.pick({"up": (28672, 4096), "down": (4096, 14336)}, {"up": (32, 256)})
    for matrix, shape in shapes.items():
        for tokens, size in {1: "few", 64: "many", target.pick(1024, 129): None}.items():
            for kind, bits in {"bfloat16": None, "int8": 8, "int4": 4}.items():
                work = partial(ProductWork, target, DTYPE, tokens, *shape, bits)
                tile = f"{size}_{kind}" if size and bits else None
                yield Benchmark(f"product {matrix} {tokens} {kind}", tile, work)


def format_benchmarks(target):
    """These share the tiles of int8, and are not tuned for."""
    shape = target.pick((28672, 4096), (32, 256))
    for name in "AWQ", "FP8", "NVFP4", "MXFP4", "Q4_K", "Q6_K":
        for tokens in 1, 64:
            work = partial(FormatWork, target, DTYPE, tokens, *shape, name)
            yield Benchmark(f"format {name} {tokens}", None, work, goal=0)


def layer_benchmarks(target):
    shape = target.pick((128, 8, 2048, 768), (2, 2, 32, 16))  # Qwen3's experts
    sizes = target.pick({16: "few", 512: "many", 2048: "many"}, {2: "few", 17: "many"})
    for tokens, size in sizes.items():
        work = partial(ExpertWork, target, DTYPE, tokens, *shape)
        yield Benchmark(f"experts {tokens}", f"{size}_plain", work)
    for name, is_delta in {"delta rule": True, "mamba2": False}.items():
        work = partial(RecurrenceWork, target, DTYPE, is_delta=is_delta)
        decodes = [(9, 1)] * target.pick(128, 2)
        yield Benchmark(f"{name} decode", "stepwise_recurrence", partial(work, decodes))
        prompt = [(0, target.pick(4096, 18))]
        # A prompt's tiles run one after another, so latency bounds it, and not the card's limits.
        tile = "tiled_delta_rule" if is_delta else "tiled_mamba2"
        yield Benchmark(f"{name} prefill", tile, partial(work, prompt), goal=0.05)


def all_benchmarks(target):
    return [
        *attention_benchmarks(target),
        *product_benchmarks(target),
        *format_benchmarks(target),
        *layer_benchmarks(target),
    ]
