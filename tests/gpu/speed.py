"""Speed on a GPU, beside the card's measured limits, torch's SDPA and Transformers."""

import gc
import time

import torch
import transformers
from torch.nn import functional

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.ops import Attention, Batch, PagedCache
from tests.gpu.shapes import random_model
from tests.support.engines import generate, random_tokens


def seconds(work, repeats=10):
    """The mean, after one run to warm up."""
    for count in 1, repeats:
        began = time.perf_counter()
        for _ in range(count):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats


def limits(device, dtype, side):
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    print(f"copy: {2 * a.nbytes / seconds(lambda: b.copy_(a)) / 1e9:,.0f} GB/s")
    print(f"matrix product: {2 * side**3 / seconds(lambda: a @ a) / 1e12:,.1f} TFLOP/s")


def attention(device, dtype, requests, context, queries, repeats=10):
    ops, layer, pages = TritonOps(device), Attention(32, 8, 128, 128**-0.5), context // 16
    like = {"dtype": dtype, "device": device}
    cache = torch.randn(requests * pages, *ops.kv_block_shape(8, 128, 16), **like)
    rows = torch.arange(requests, device=device).repeat_interleave(queries).int()
    positions = torch.arange(context - queries, context, device=device).repeat(requests).int()
    tables = torch.randperm(len(cache), device=device).int().view(requests, pages)
    qkv, batch = torch.randn(len(rows), 48 * 128, **like), Batch(rows, positions, rows)
    q, (k, v) = (
        torch.randn(requests, 32, queries, 128, **like),
        torch.randn(2, requests, 8, context, 128, **like),
    )
    ours = seconds(lambda: ops.attention(qkv, layer, PagedCache(cache, tables), batch), repeats)
    theirs = seconds(
        lambda: functional.scaled_dot_product_attention(
            q, k, v, is_causal=queries > 1, enable_gqa=True
        ),
        repeats,
    )
    work, unit = (
        (cache.nbytes / 1e9, "GB/s")
        if queries == 1
        else (2 * len(rows) * context * 4096 / 1e12, "TFLOP/s")
    )
    print(
        f"attention, {requests} x {queries} of {context}: {work / ours:,.1f} {unit}; "
        f"SDPA, unpaged: {work / theirs:,.1f}"
    )


def throughput(device, dtype, shape, batches, length):
    """Prompts and outputs of `length` tokens each."""
    most = max(batches)
    prompts = [random_tokens(length, shape.vocab_size, seed) for seed in range(most)]
    sizes = SchedulerConfig(
        most * (length // 8 + 1), 16, most, min(4096, most * length), prefix_caching=False
    )
    runner = ModelRunner(random_model(TritonOps(device), dtype, shape), sizes, 2 * length, dtype)
    core, ours = EngineCore(Scheduler(sizes), runner, overlap=1), {}
    for count in batches:
        adds = [AddRequest(i, prompts[i], Sampling(length)) for i in range(count)]
        ours[count] = seconds(lambda adds=adds, core=core: generate(core, adds), 1)
    del core, runner
    gc.collect()
    torch.cuda.empty_cache()
    with device:
        peer = transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype)
    for count in batches:
        ids, options = (
            torch.tensor(prompts[:count], device=device),
            {"max_new_tokens": length, "min_new_tokens": length},
        )
        theirs = seconds(
            lambda ids=ids, options=options: peer.generate(
                ids, do_sample=False, pad_token_id=0, **options
            ),
            1,
        )
        made = count * length
        print(
            f"{count} requests: {made / ours[count]:,.1f} tokens a second; "
            f"Transformers: {made / theirs:,.1f}"
        )
