"""Figures that `tailrace bench` cannot give: `python -m tests.load.figures NAME [ARGUMENTS]`."""

import math
import statistics
import sys
import time
from pathlib import Path

import psutil

from tailrace import LLM, SamplingParams
from tailrace.bench.workloads import WORKLOADS
from tailrace_engine.core.loop import EngineCore
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from tests.support.api import Api
from tests.support.fakes import FakeRunner
from tests.support.processes import Service

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def perplexity(path, windows=8, length=512):
    text = " ".join(Path(path).read_text().split())
    for quantization in None, "int8", "int4":
        with LLM(SMOL, quantization=quantization) as llm:
            ids = llm.get_tokenizer().encode(text[:200_000])
            prompts = [
                {"prompt_token_ids": ids[i * length : (i + 1) * length]} for i in range(windows)
            ]
            outputs = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), False)
        scores = [
            each[token].logprob
            for output in outputs
            for token, each in zip(
                output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True
            )
        ]
        print(f"{quantization or '16 bits'}: {math.exp(-statistics.fmean(scores)):.3f}")


def footprint():
    for _ in range(3):
        began = time.monotonic()
        with Service("serve", SMOL, "--port=0") as server:
            (api := Api(server.url)).ask(prompt="a", max_tokens=1)
            seconds = time.monotonic() - began
            api.ask(prompt=list(range(1000, 2000)))
            tree = [psutil.Process(server.process.pid), *server.children()]
            size = sum(each.memory_full_info().pss for each in tree) >> 20
            print(f"first token after {seconds:.1f} s; PSS {size} MiB after a 1,000-token prompt")


def scheduling():
    for waiting in 100, 10_000:
        scheduler = Scheduler(limits := SchedulerConfig(100_000, 16, 64, 256))
        core, times = EngineCore(scheduler, FakeRunner(limits, 1000, audit=False)), []

        def timed(schedule=scheduler.schedule, times=times):
            began, step = time.perf_counter(), schedule()
            times.append(time.perf_counter() - began)
            return step

        scheduler.schedule = timed
        core.step(AddRequest(i, [i] * 8, Sampling(5000)) for i in range(64 + waiting))
        for _ in range(1000):
            core.step()
        print(f"{waiting} waiting: {statistics.median(times) * 1e6:.0f} microseconds a step")


def speculation():
    """The rows that `chat` computes, with and without it."""
    from tailrace_engine.core.build import build_core
    from tailrace_engine.settings import EngineSettings
    from tests.support.checkpoints import find

    chat = WORKLOADS["chat"]
    core = build_core(find(SMOL), EngineSettings(speculative_config='{"method": "ngram"}'))[0]
    bodies, rows, forward = chat.bodies("0", 30000), [], core.runner.forward
    core.runner.forward = lambda plan: rows.extend(c.size for c in plan.chunks) or forward(plan)
    adds = [
        AddRequest(i, body["prompt"], Sampling(body["max_tokens"])) for i, body in enumerate(bodies)
    ]
    while adds or core.busy:
        room = chat.concurrency - len(core.scheduler.requests)
        core.step(adds[:room])
        del adds[:room]
    needed = sum(len(body["prompt"]) + body["max_tokens"] - 1 for body in bodies)
    print(f"{sum(rows)} rows for {needed}: {sum(rows) / needed - 1:.2%} more")


def generate_loop():
    """The first 8 requests of `chat`, one after another, on Transformers in float32."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    bodies, began = WORKLOADS["chat"].bodies("0", 30000)[:8], time.perf_counter()
    for body in bodies:
        lengths = dict.fromkeys(("max_new_tokens", "min_new_tokens"), body["max_tokens"])
        model.generate(torch.tensor([body["prompt"]]), do_sample=False, **lengths)
    made = sum(body["max_tokens"] for body in bodies)
    print(f"{made / (time.perf_counter() - began):.1f} tokens a second")


if __name__ == "__main__":
    figures = perplexity, footprint, scheduling, speculation, generate_loop
    {each.__name__: each for each in figures}[sys.argv[1]](*sys.argv[2:])
