"""`python -m tests.load.drafts FIGURE ...` measures a server with a draft model beside one without.

stream MODEL DRAFT [LLAMA_SERVER MODEL_GGUF DRAFT_GGUF]  one request at a time, in turns
batch  MODEL DRAFT                                       16 requests at once
"""

import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.load.quantized import ours, theirs
from tests.support.api import Api, text_of

RUNS = 3
MAX_TOKENS = 96
BATCH_SIZE = 16
PROMPTS = {
    "chat": [
        "Why does bread go stale faster in the fridge than on the counter?",
        "Write a short email to my landlord, asking for the broken heating to be repaired.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists into one sorted list.",
        "Write a JavaScript class for a queue, with enqueue, dequeue and peek methods.",
    ],
}
# llama.cpp has other defaults for these.
SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": MAX_TOKENS}


def drafted_by(draft, **options):
    return "--speculative-config", json.dumps({"model": draft, **options})


def ask(api, prompt, **options):
    answer = api.ask(messages=[{"role": "user", "content": prompt}], **SAMPLING, **options)
    return text_of(answer["choices"][0]), answer["usage"]["completion_tokens"]


def timed(work):
    """Return the tokens a second, counting the time for the prompts, and the texts."""
    began = time.perf_counter()
    texts, counts = zip(*work(), strict=True)
    return sum(counts) / (time.perf_counter() - began), texts


def stream(model, draft, llama_server=None, model_gguf=None, draft_gguf=None):
    servers = {
        "plain": ours(model),
        "draft": ours(model, *drafted_by(draft)),
        "int8 draft": ours(model, *drafted_by(draft, quantization="int8")),
    }
    if llama_server:
        flags = ["-np", 1, "-md", draft_gguf, "--spec-type", "draft-simple"]
        servers["llama.cpp, draft"] = theirs(llama_server, model_gguf, flags)
    rates = defaultdict(list)
    with contextlib.ExitStack() as stack:
        apis = {name: Api(stack.enter_context(each).url) for name, each in servers.items()}
        for run in range(RUNS):
            for temperature in 0, 0.7:
                for kind, prompts in PROMPTS.items():
                    results = take_turns(apis, prompts, temperature=temperature, seed=run)
                    for name, rate in results.items():
                        rates[f"{kind}, temperature {temperature}, {name}"].append(rate)
    report(rates)


def take_turns(apis, prompts, **options):
    results = {
        name: timed(lambda api=api: [ask(api, prompt, **options) for prompt in prompts])
        for name, api in apis.items()
    }
    assert results["plain"][1] == results["draft"][1] == results["int8 draft"][1]
    return {name: rate for name, (rate, _) in results.items()}


def batch(model, draft):
    prompts = [*PROMPTS["chat"], *PROMPTS["code"]] * (BATCH_SIZE // 4)
    rates = defaultdict(list)
    with (
        ours(model) as plain,
        ours(model, *drafted_by(draft)) as drafted,
        ThreadPoolExecutor(BATCH_SIZE) as threads,
    ):
        for run in range(RUNS):
            for name, server in {"plain": plain, "draft": drafted}.items():
                ask_one = partial(ask_of_batch, Api(server.url), prompts, run)
                rate, _ = timed(partial(threads.map, ask_one, range(BATCH_SIZE)))
                rates[name].append(rate)
    report(rates)


def ask_of_batch(api, prompts, run, index):
    return ask(api, prompts[index], temperature=0.7, seed=run * BATCH_SIZE + index)


def report(rates):
    for name, values in rates.items():
        rounded = [round(each, 1) for each in values]
        print(f"{name}: {statistics.median(values):.1f} tokens a second, the median of {rounded}")


FIGURES = {figure.__name__: figure for figure in (stream, batch)}

if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in FIGURES:
        sys.exit(__doc__)
    FIGURES[sys.argv[1]](*sys.argv[2:])
