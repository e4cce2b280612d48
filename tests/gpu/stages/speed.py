"""Stage 5: speed, as a share of the card's measured limits, and beside each peer."""

import copy
import re
import statistics
import time
from functools import partial

import torch
import transformers

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_store.store import KVStore
from tailrace_engine.messages import AbortRequest, AddRequest, Sampling
from tailrace_engine.models.footprint import measure_footprint
from tailrace_engine.runner.cache_tensors import layout_of
from tailrace_engine.runner.model_runner import ModelRunner
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tailrace_kernels.ops import SamplingTable
from tests.gpu import families, shapes
from tests.gpu.benchmarks import DTYPE, all_benchmarks
from tests.gpu.peers import PEERS
from tests.gpu.timing import beyond_the_cache, measure_limits, replay_seconds
from tests.support.engines import for_model, random_tokens

ONE_STREAM_GOAL = 0.7  # of the speed at which the card can read the weights
BLOCK_SIZE = 16
BYTES_PER_LAYER = 0.6e9  # its weights, and the cache of the largest batch
BYTES_BESIDE_LAYERS = 8e9


def report_limits(target):
    limits = measure_limits(target)
    return {
        "GB/s": limits.bytes_per_second / 1e9,
        "TFLOP/s": limits.operations_per_second / 1e12,
        "tiles tuned on": target.tiles().tuned_on,
    }


def time_ours(target, benchmark):
    works = beyond_the_cache(target, benchmark.make_work)
    seconds = replay_seconds(target, [work.bind(target.ops()) for work in works])
    figures = measure_limits(target).shares(works[0], seconds)
    if benchmark.tile:
        figures |= {"tile": benchmark.tile, "goal": benchmark.goal}
    return figures


def time_peer(target, benchmark, peer):
    works = beyond_the_cache(target, benchmark.make_work)
    theirs = replay_seconds(target, [peer(target, work) for work in works])
    ours = replay_seconds(target, [work.bind(target.ops()) for work in works])
    return {"microseconds": theirs * 1e6, "ours": ours * 1e6, "our speed-up": theirs / ours}


def time_sampler(target, temperature, top_p=1.0, top_k=0):
    count, vocab_size = target.pick((256, 128256), (1, 5000))
    full = partial(torch.full, (count,), device=target.device)
    rows = torch.arange(count, dtype=torch.int32, device=target.device)
    table = SamplingTable(full(temperature), full(top_p), full(0.0), full(top_k).int(), rows.long())
    all_logits = torch.randn(2, count, vocab_size, device=target.device) * 3
    runs = [partial(target.ops().sample, logits, table, rows, rows) for logits in all_logits]
    seconds = replay_seconds(target, runs)
    one_read = all_logits[0].nbytes / measure_limits(target).bytes_per_second
    return {"microseconds": seconds * 1e6, "times one read of the logits": seconds / one_read}


def llama_config(target):
    """Llama-3-8B's shape, with as many of its layers as the card holds."""
    if target.is_tiny:
        return shapes.config(**families.family_config(target, "dense")[1])
    room = torch.cuda.mem_get_info()[1] - BYTES_BESIDE_LAYERS
    return shapes.config(num_hidden_layers=max(1, min(32, int(room / BYTES_PER_LAYER))))


def prompts_for(target, count):
    return [random_tokens(target.pick(128, 2), 256, seed) for seed in range(count)]


def time_llama(target, method, batch_sizes):
    """Time decode steps of the whole core, with graphs and overlap."""
    config = llama_config(target)
    num_steps = target.pick(64, 2)
    max_len = target.pick(256, 16)
    count = max(batch_sizes)
    model = shapes.random_model(target.ops(), DTYPE, config, method)
    limits = SchedulerConfig(
        num_blocks=count * max_len // BLOCK_SIZE,
        block_size=BLOCK_SIZE,
        max_num_seqs=count,
        max_num_batched_tokens=min(4096, count * max_len // 2),
        prefix_caching=False,
    )
    limits = for_model(limits, model, DTYPE)
    core = EngineCore(Scheduler(limits), ModelRunner(model, limits, max_len, DTYPE), overlap=1)

    figures = {"layers": config.num_hidden_layers}
    for size in batch_sizes:
        figures[f"tokens a second at {size}"] = decode_rate(target, core, size, num_steps)
    tied = copy.copy(config)
    tied.tie_word_embeddings = True  # which leaves out the embedding table, of which a row is read
    weight_bytes = measure_footprint(tied, method).weight_bytes(DTYPE)
    share = figures["tokens a second at 1"] * weight_bytes / measure_limits(target).bytes_per_second
    figures |= {"share of bandwidth at 1": share, "limit": "bandwidth", "share": share}
    return figures if method else figures | {"goal": ONE_STREAM_GOAL, "tile": "decode_128"}


def time_store(target):
    """Time a prompt's first token when it is computed, and when it is loaded from host memory."""
    config = llama_config(target)
    length = target.pick(3000, 17)
    model = shapes.random_model(target.ops(), DTYPE, config, None)
    limits = SchedulerConfig(length // BLOCK_SIZE + 2, BLOCK_SIZE, 1, target.pick(4096, 32))
    limits = for_model(limits, model, DTYPE)
    block_bytes = layout_of(model, BLOCK_SIZE).block_bytes(DTYPE.itemsize)
    core = EngineCore(Scheduler(limits), ModelRunner(model, limits, length + 1, DTYPE), overlap=1)
    store = KVStore(None, block_bytes=block_bytes, host_bytes=2 * limits.num_blocks * block_bytes)
    core.scheduler.connect(store, seconds_per_token=1)

    def first_token(seed):
        commands = [AddRequest(0, random_tokens(length, config.vocab_size, seed), Sampling(1))]
        began = time.perf_counter()
        while not (outputs := core.step(commands).outputs):
            commands = []
        milliseconds = (time.perf_counter() - began) * 1000
        while core.busy:
            core.step()
        return milliseconds, outputs[0].num_cached_tokens

    # The pool holds one prompt and the store two. The first round compiles and allocates.
    rounds = []
    for seed in range(target.pick(4, 2)):
        computed, _ = first_token(seed)
        first_token(f"another {seed}")
        loaded, num_cached = first_token(seed)
        assert num_cached > length - BLOCK_SIZE - 1, f"only {num_cached} tokens were loaded"
        rounds.append((computed, loaded))
    computed, loaded = map(statistics.median, zip(*rounds[1:], strict=True))
    return {"ms computed": computed, "ms loaded": loaded}


def decode_rate(target, core, size, num_steps):
    sampling = Sampling(target.pick(127, 12))
    prompts = prompts_for(target, size)
    core.step([AddRequest(index, prompt, sampling) for index, prompt in enumerate(prompts)])
    while len(core.step().outputs) < size:
        pass
    began = time.perf_counter()
    num_tokens = sum(len(core.step().outputs) for _ in range(num_steps))
    seconds = time.perf_counter() - began
    assert num_tokens == size * num_steps, "a request ended while it was timed"
    core.step([AbortRequest(index) for index in range(size)])
    return num_tokens / seconds


def time_transformers(target, batch_sizes):
    with target.device:
        model = transformers.AutoModelForCausalLM.from_config(llama_config(target), dtype=DTYPE)
    num_steps = target.pick(16, 2)
    figures = {}
    for size in batch_sizes:
        ids = torch.tensor(prompts_for(target, size), device=target.device)
        cache = None
        with torch.no_grad():
            for step in range(2 + num_steps):
                if step == 2:  # after the prompt, and a decode to warm up
                    ids.tolist()
                    began = time.perf_counter()
                output = model(ids, past_key_values=cache, logits_to_keep=1)
                cache = output.past_key_values
                ids = output.logits.argmax(-1)
        ids.tolist()  # waits for the device
        figures[f"tokens a second at {size}"] = size * num_steps / (time.perf_counter() - began)
    return figures


def cases(target):
    batch_sizes = target.pick([1, 64, 256], [1, 2])
    benchmarks = all_benchmarks(target)
    yield "limits", partial(report_limits, target)
    yield "llama bfloat16", partial(time_llama, target, None, batch_sizes)
    for benchmark in benchmarks:
        yield benchmark.name, partial(time_ours, target, benchmark)
    yield "sampler greedy", partial(time_sampler, target, 0.0)
    yield "sampler top-p", partial(time_sampler, target, 1.0, top_p=0.9)
    yield "sampler top-p and top-k", partial(time_sampler, target, 1.0, top_p=0.9, top_k=40)
    yield "llama from host memory", partial(time_store, target)
    yield "llama int4", partial(time_llama, target, "int4", [1])
    yield "llama bfloat16 by Transformers", partial(time_transformers, target, batch_sizes)
    for name, (pattern, peer) in PEERS.items():
        for benchmark in benchmarks:
            if re.fullmatch(pattern, benchmark.name):
                yield f"{benchmark.name} by {name}", partial(time_peer, target, benchmark, peer)
