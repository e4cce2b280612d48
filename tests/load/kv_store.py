"""`python -m tests.load.kv_store FIGURE` measures a server with --kv-store beside one without.

restart        the time to the first token of a long prompt that the last server answered
conversations  the throughput of conversations that total four times the KV pool
overhead       the throughput of requests that share nothing
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.load.figures import SMOL
from tests.support.api import Api
from tests.support.engines import random_tokens
from tests.support.processes import Service

RUNS = 3
VOCAB = 49152
# Each conversation has a document, and then questions and answers of 32 tokens each.
CONVERSATIONS = 8
DOCUMENT_TOKENS = 1024
TURNS = 8
TURN_TOKENS = 32
OPEN_AT_ONCE = 2


def serve(*flags):
    return Service("serve", SMOL, "--port=0", *flags)


def drop_from_page_cache(folder):
    os.sync()
    for path in Path(folder).glob("*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart():
    def first_token(prompt, *flags):
        with serve(*flags) as server:
            api = Api(server.url)
            api.ask(prompt="a", max_tokens=1)
            began = time.perf_counter()
            answer = api.ask(prompt=prompt, max_tokens=1, temperature=0, logprobs=5)
            return time.perf_counter() - began, answer["choices"][0]["logprobs"]

    times = defaultdict(list)
    for run in range(RUNS):
        prompt = random_tokens(3000, VOCAB, run)
        with tempfile.TemporaryDirectory() as folder:
            first_token(prompt, "--kv-store", folder)
            results = {"no store": first_token(prompt)}
            drop_from_page_cache(folder)
            results["store"] = first_token(prompt, "--kv-store", folder)
        for name, (seconds, logprobs) in results.items():
            assert logprobs == results["no store"][1]
            times[name].append(seconds * 1000)
    report(times, "ms")


def conversations():
    def take_turn(api, history, seed):
        history += random_tokens(TURN_TOKENS, VOCAB, seed)
        options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        answer = api.ask(prompt=history, max_tokens=TURN_TOKENS, **options)
        history += answer["choices"][0]["token_ids"]

    def talk(api, run):
        seeds = [f"{run} {each}" for each in range(CONVERSATIONS)]
        histories = [random_tokens(DOCUMENT_TOKENS, VOCAB, seed) for seed in seeds]
        began = time.perf_counter()
        with ThreadPoolExecutor(OPEN_AT_ONCE) as threads:
            for turn in range(TURNS):
                turn_seeds = [f"{seed} {turn}" for seed in seeds]
                list(threads.map(take_turn, [api] * CONVERSATIONS, histories, turn_seeds))
        return CONVERSATIONS * TURNS * TURN_TOKENS / (time.perf_counter() - began), histories

    total_tokens = CONVERSATIONS * (DOCUMENT_TOKENS + TURNS * 2 * TURN_TOKENS)
    pool = f"--num-gpu-blocks-override={total_tokens // 4 // 16}"
    rates = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(pool) as plain,
        serve(pool, "--kv-store", folder) as stored,
    ):
        apis = {"no store": Api(plain.url), "store": Api(stored.url)}
        for run in range(RUNS):
            results = {name: talk(api, run) for name, api in apis.items()}
            for name, (rate, histories) in results.items():
                assert histories == results["no store"][1]
                rates[name].append(rate)
    report(rates, "tokens a second")


def overhead(workloads="chat,long"):
    with (
        tempfile.TemporaryDirectory() as folder,
        serve() as plain,
        serve("--kv-store", folder) as stored,
    ):
        urls = f"plain={plain.url}", f"store={stored.url}"
        command = [sys.executable, "-m", "tailrace", "bench", *urls, "--workload", workloads]
        subprocess.run(command, check=True)


def report(samples, unit):
    for name, values in samples.items():
        rounded = json.dumps([round(each, 1) for each in values])
        print(f"{name}: {statistics.median(values):.1f} {unit}, the median of {rounded}")


FIGURES = {figure.__name__: figure for figure in (restart, conversations, overhead)}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in FIGURES:
        sys.exit(__doc__)
    FIGURES[sys.argv[1]](*sys.argv[2:])
