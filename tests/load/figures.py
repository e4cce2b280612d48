"""Figures that `tailrace bench` cannot give: `python -m tests.load.figures NAME [ARGUMENTS]`."""

import math
import statistics
import sys
import time
from pathlib import Path

import psutil

from tailrace import LLM, SamplingParams
from tailrace.bench.settings import BenchSettings
from tailrace.bench.workloads import WORKLOADS
from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tests.support.api import Api
from tests.support.fakes import FakeRunner
from tests.support.processes import Service

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PERPLEXITY_WINDOWS = 8
PERPLEXITY_WINDOW_TOKENS = 512


def perplexity(path):
    """The perplexity of the start of a text file, at 16 bits and with each quantization."""
    text = " ".join(Path(path).read_text().split())
    length = PERPLEXITY_WINDOW_TOKENS
    score_only = SamplingParams(max_tokens=0, prompt_logprobs=0)
    for quantization in (None, "int8", "int4"):
        with LLM(SMOL, quantization=quantization) as llm:
            ids = llm.get_tokenizer().encode(text[:200_000])
            starts = range(0, PERPLEXITY_WINDOWS * length, length)
            prompts = [{"prompt_token_ids": ids[start : start + length]} for start in starts]
            outputs = llm.generate(prompts, score_only, use_tqdm=False)
        logprobs = []
        for output in outputs:
            scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
            logprobs += [by_token[token].logprob for token, by_token in scored]
        print(f"{quantization or '16 bits'}: {math.exp(-statistics.fmean(logprobs)):.3f}")


def footprint():
    """The time from starting `serve` to its first token, and the memory of its processes."""
    for _ in range(3):
        began = time.monotonic()
        with Service("serve", SMOL, "--port=0") as server:
            api = Api(server.url)
            api.ask(prompt="a", max_tokens=1)
            seconds = time.monotonic() - began
            api.ask(prompt=list(range(1000, 2000)))
            processes = [psutil.Process(server.process.pid), *server.children()]
            size = sum(process.memory_full_info().pss for process in processes) >> 20
            print(f"first token after {seconds:.1f} s; PSS {size} MiB after a 1,000-token prompt")


def scheduling():
    """The time to schedule a step of 64 requests, with a short queue and with a long one."""
    for waiting in (100, 10_000):
        print(f"{waiting} waiting: {seconds_to_schedule(waiting) * 1e6:.0f} microseconds a step")


def seconds_to_schedule(waiting):
    config = SchedulerConfig(
        num_blocks=100_000, block_size=16, max_num_seqs=64, max_num_batched_tokens=256
    )
    scheduler = Scheduler(config)
    core = EngineCore(scheduler, FakeRunner(config, vocab=1000, audit=False))
    schedule = scheduler.schedule
    times = []

    def timed_schedule():
        began = time.perf_counter()
        step = schedule()
        times.append(time.perf_counter() - began)
        return step

    scheduler.schedule = timed_schedule
    count = config.max_num_seqs + waiting
    core.step(AddRequest(i, [i] * 8, Sampling(max_tokens=5000)) for i in range(count))
    for _ in range(1000):
        core.step()
    return statistics.median(times)


def chat_bodies():
    return WORKLOADS["chat"].bodies(seed="0", vocab=BenchSettings().vocab)


def speculation():
    """The tokens that `chat` computes with n-gram speculation, beyond those that it needs."""
    from tailrace_engine.core.build import build_core
    from tailrace_engine.settings import EngineSettings
    from tests.support.checkpoints import find

    core, _ = build_core(find(SMOL), EngineSettings(speculative_config='{"method": "ngram"}'))
    forward = core.runner.forward
    computed = 0

    def counting_forward(plan):
        nonlocal computed
        computed += sum(chunk.size for chunk in plan.chunks)
        return forward(plan)

    core.runner.forward = counting_forward
    bodies = chat_bodies()
    unsent = [
        AddRequest(i, body["prompt"], Sampling(max_tokens=body["max_tokens"]))
        for i, body in enumerate(bodies)
    ]
    while unsent or core.busy:
        room = WORKLOADS["chat"].concurrency - len(core.scheduler.requests)
        core.step(unsent[:room])
        del unsent[:room]
    needed = sum(len(body["prompt"]) + body["max_tokens"] - 1 for body in bodies)
    print(f"{computed} tokens computed for {needed} needed: {computed / needed - 1:.2%} more")


def generate_loop():
    """The first 8 requests of `chat`, one after another, on Transformers in float32."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    bodies = chat_bodies()[:8]
    began = time.perf_counter()
    for body in bodies:
        length = body["max_tokens"]
        prompt = torch.tensor([body["prompt"]])
        model.generate(prompt, do_sample=False, min_new_tokens=length, max_new_tokens=length)
    generated = sum(body["max_tokens"] for body in bodies)
    print(f"{generated / (time.perf_counter() - began):.1f} tokens a second")


FIGURES = {
    figure.__name__: figure
    for figure in (perplexity, footprint, scheduling, speculation, generate_loop)
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in FIGURES:
        sys.exit(f"name one figure: {', '.join(FIGURES)}")
    FIGURES[sys.argv[1]](*sys.argv[2:])
