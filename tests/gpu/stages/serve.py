"""Stage 4: `tailrace serve` through HTTP, with its pool filled until it preempts."""

import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import torch

from tests.gpu import families
from tests.gpu.stages.models import TOKENIZER_SIZE, TOLERANCE
from tests.support.engines import random_tokens

BLOCK_SIZE = 16
# A token takes 256 KiB of cache and little arithmetic, so even a large pool is soon full.
LARGE_CACHE = {"num_hidden_layers": 8, "num_attention_heads": 64, "num_key_value_heads": 64}
REHEARSAL_LAUNCHER = "-c", "from tests.gpu.rehearsal_server import main; main()"
# With no GPU, there is no memory to measure.
REHEARSAL_FLAGS = (
    "--backend=triton",
    "--kv-cache-dtype=bfloat16",
    "--kv-cache-memory-bytes=8192",
    "--max-num-batched-tokens=16",
    "--max-num-seqs=4",
)
HTTP = build_opener(ProxyHandler({}))  # the server is on loopback, whatever proxy is set


@contextmanager
def server(target, folder):
    """Yield its address, and what it printed as it started."""
    launcher = REHEARSAL_LAUNCHER if target.is_rehearsal else ("-m", "tailrace")
    command = [sys.executable, *launcher, "serve", folder, "--host=127.0.0.1", "--port=0"]
    flags = ["--no-log-requests", *(REHEARSAL_FLAGS if target.is_rehearsal else ())]
    with tempfile.NamedTemporaryFile("ab") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log)
        read_output = partial(Path(log.name).read_text, errors="replace")
        try:
            while not (address := re.search(r"Serving +(\S+)/v1", read_output())):
                assert process.poll() is None, f"the server ended: {read_output()[-400:]}"
                time.sleep(0.1)
            yield address[1], read_output()
        finally:
            process.terminate()
            process.wait()
            print(read_output(), file=sys.stderr)


def complete(address, max_tokens, prompt):
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "seed": 0,
        "top_p": 0.9,
        "logprobs": 0,
        "return_token_ids": True,
    }
    headers = {"Content-Type": "application/json"}
    request = Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    with HTTP.open(request) as response:
        return json.load(response)["choices"][0]


def metric(address, name):
    with HTTP.open(f"{address}/metrics") as response:
        values = re.findall(rf"^{name}\S* (\S+)$", response.read().decode(), re.MULTILINE)
    assert values, f"/metrics has no {name}"
    return sum(map(float, values))


def check_serving(target):
    model_type, values = families.family_config(target, "dense")
    folder = families.save_random(model_type, values | target.pick(LARGE_CACHE, {}))
    began = time.monotonic()
    with server(target, folder) as (address, output):
        start_up_seconds = time.monotonic() - began
        assert "Triton kernels" in output, "the server did not choose the GPU back end"
        pool_tokens = int(re.search(r"([\d,]+) tokens fit", output)[1].replace(",", ""))
        # The first prompts fill the pool, and others wait. So the first to grow must preempt one.
        num_fitting = target.pick(128, 4)
        length = pool_tokens // num_fitting // BLOCK_SIZE * BLOCK_SIZE - 2
        length = min(length, families.MAX_POSITIONS - 100)
        count = pool_tokens // length * 3 // 2
        prompts = [random_tokens(length, TOKENIZER_SIZE, seed) for seed in range(count)]
        max_tokens = target.pick(80, 8)
        with ThreadPoolExecutor(count) as threads:
            choices = list(threads.map(partial(complete, address, max_tokens), prompts))
        preemptions = metric(address, "vllm:num_preemptions_total")
        # A core that ran out of memory would be restarted, and its requests would still succeed.
        restarts = metric(address, "tailrace:core_restarts_total")
    assert not restarts, f"the engine's core died {restarts:.0f} times"
    assert preemptions, f"{count} requests of {length} tokens caused no preemption"

    oracle = families.load_oracle(folder).to(target.device)
    oracle.set_attn_implementation("sdpa")
    errors = []
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = choice["token_ids"]
        assert len(tokens) == max_tokens, f"a request got {len(tokens)} of {max_tokens} tokens"
        want = families.oracle_logprobs(oracle, prompt + tokens[:-1], max_tokens)
        got = torch.tensor(choice["logprobs"]["token_logprobs"])
        differences = (got - want[range(max_tokens), tokens]) / want.std(1)
        errors.append(differences.square().mean().sqrt())
    error = torch.stack(errors).max().item()
    assert error <= TOLERANCE, f"an answer is off by {error:.3g} of the spread of the logits"
    return {
        "error": error,
        "pool tokens": pool_tokens,
        "requests": count,
        "preemptions": int(preemptions),
        "start-up seconds": start_up_seconds,
    }


def cases(target):
    yield "full pool", partial(check_serving, target)
