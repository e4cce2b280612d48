"""Speed on a GPU, beside the GPU's measured limits, torch's SDPA and Transformers."""

import gc
import time
from functools import partial

import torch
import transformers
from torch.nn import functional

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.ops import Batch, PagedCache
from tailrace_kernels.params import Attention
from tests.gpu.shapes import random_model
from tests.kernels.cases import split_qkv
from tests.support.engines import for_model, generate, random_tokens

BLOCK_SIZE = 16
NUM_HEADS = 32
NUM_KV_HEADS = 8
HEAD_DIM = 128


def seconds(work, repeats=10):
    """Return the mean time of `work`, after one run to warm up."""

    def run(count):
        for _ in range(count):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    run(1)
    began = time.perf_counter()
    run(repeats)
    return (time.perf_counter() - began) / repeats


def limits(device, dtype, side):
    """Print the memory bandwidth and the arithmetic rate, from square matrices."""
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    print(f"copy: {2 * a.nbytes / seconds(lambda: b.copy_(a)) / 1e9:,.0f} GB/s")
    print(f"matrix product: {2 * side**3 / seconds(lambda: a @ a) / 1e12:,.1f} TFLOP/s")


def attention(device, dtype, requests, context, queries, repeats=10):
    """Print attention's speed when each request computes the last `queries` of `context` tokens."""
    randn = partial(torch.randn, dtype=dtype, device=device)
    ops = TritonOps(device)
    layer = Attention(NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, scale=HEAD_DIM**-0.5)
    num_blocks = requests * (context // BLOCK_SIZE)
    cache = PagedCache(
        blocks=randn(num_blocks, *ops.kv_block_shape(NUM_KV_HEADS, HEAD_DIM, BLOCK_SIZE)),
        block_tables=torch.randperm(num_blocks, device=device).int().view(requests, -1),
    )
    rows = torch.arange(requests, device=device).repeat_interleave(queries).int()
    positions = torch.arange(context - queries, context, device=device).repeat(requests).int()
    batch = Batch(token_ids=rows, positions=positions, rows=rows)
    qkv = randn(len(rows), (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_DIM)
    ours = seconds(partial(ops.attention, *split_qkv(qkv, layer), layer, cache, batch), repeats)

    q = randn(requests, NUM_HEADS, queries, HEAD_DIM)
    k, v = randn(2, requests, NUM_KV_HEADS, context, HEAD_DIM)
    sdpa = partial(functional.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
    theirs = seconds(partial(sdpa, q, k, v), repeats)

    # Decode is bound by memory, and prefill by arithmetic.
    if queries == 1:
        work = cache.blocks.nbytes / 1e9
        unit = "GB/s"
    else:
        work = 2 * len(rows) * context * NUM_HEADS * HEAD_DIM / 1e12
        unit = "TFLOP/s"
    print(
        f"attention, {requests} x {queries} of {context}: {work / ours:,.1f} {unit}; "
        f"SDPA, unpaged: {work / theirs:,.1f}"
    )


def throughput(device, dtype, shape, batch_sizes, length):
    """Print the tokens a second at each batch size, for prompts and outputs of `length` tokens."""
    prompts = [random_tokens(length, shape.vocab_size, seed) for seed in range(max(batch_sizes))]
    ours = time_tailrace(device, dtype, shape, prompts, batch_sizes)
    gc.collect()
    torch.cuda.empty_cache()
    theirs = time_transformers(device, dtype, shape, prompts, batch_sizes)
    for count in batch_sizes:
        tokens = count * length
        print(
            f"{count} requests: {tokens / ours[count]:,.1f} tokens a second; "
            f"Transformers: {tokens / theirs[count]:,.1f}"
        )


def time_tailrace(device, dtype, shape, prompts, batch_sizes):
    length = len(prompts[0])
    config = SchedulerConfig(
        num_blocks=len(prompts) * (2 * length // BLOCK_SIZE + 1),
        block_size=BLOCK_SIZE,
        max_num_seqs=len(prompts),
        max_num_batched_tokens=min(4096, len(prompts) * length),
        prefix_caching=False,
    )
    model = random_model(TritonOps(device), dtype, shape)
    config = for_model(config, model, dtype)
    runner = ModelRunner(model, config, 2 * length, dtype)
    core = EngineCore(Scheduler(config), runner, overlap=1)
    times = {}
    for count in batch_sizes:
        requests = [AddRequest(i, prompts[i], Sampling(length)) for i in range(count)]
        times[count] = seconds(partial(generate, core, requests), repeats=1)
    return times


def time_transformers(device, dtype, shape, prompts, batch_sizes):
    length = len(prompts[0])
    with device:
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype)
    times = {}
    for count in batch_sizes:
        work = partial(
            model.generate,
            torch.tensor(prompts[:count], device=device),
            do_sample=False,
            pad_token_id=0,
            max_new_tokens=length,
            min_new_tokens=length,
        )
        times[count] = seconds(work, repeats=1)
    return times
