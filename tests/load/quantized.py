"""`python -m tests.load.quantized FIGURE ...` measures int4 and GGUF files beside llama.cpp.

    speed      MODEL LLAMA_SERVER GGUF...  the rates of `tailrace bench`, with the servers in turns
    start      MODEL LLAMA_SERVER GGUF     the time from starting each server to its first token
    divergence MODEL TEXT_FILE GGUF...     the KL divergence from the model's 16-bit weights

Tailrace serves MODEL with `--quantization int4`, and the first GGUF file too.
"""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import httpx
import psutil
import torch

from tailrace_engine.models.loader import load_model
from tailrace_kernels.backends import load_ops
from tests.support.checkpoints import find
from tests.support.engines import all_logits

THREADS = len(os.sched_getaffinity(0))
WINDOW_TOKENS = 512
NUM_WINDOWS = 40
NUM_STARTS = 3
# llama.cpp is fastest with a slot for each open request, and one pool only if there are several.
LLAMA_FLAGS = {
    "decode,prompt": ["-np", "1", "--no-kv-unified"],
    "batch": ["-np", "16", "--kv-unified"],
}


class Server:
    """Entering waits for its first token, and notes the time and the memory that that took."""

    def __init__(self, *command):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*map(str, command), "--port", str(port)]

    def __enter__(self):
        self.peak_bytes = 0
        with httpx.Client(base_url=self.url, timeout=60) as client:
            began = time.monotonic()
            self._process = psutil.Popen(
                self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            while not self._answers(client):
                assert self._process.poll() is None, f"{self._command} ended"
                time.sleep(0.05)
        self.seconds = time.monotonic() - began
        return self

    def _answers(self, client):
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [self._process, *self._process.children(recursive=True)]
            self.peak_bytes = max(
                self.peak_bytes, sum(each.memory_info().rss for each in processes)
            )
        try:
            return client.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).is_success
        except httpx.TransportError:
            return False

    def __exit__(self, *_):
        self._process.terminate()
        self._process.wait()


def ours(model, *flags):
    return Server(sys.executable, "-m", "tailrace", "serve", model, *flags)


def theirs(llama_server, gguf, flags):
    return Server(llama_server, "-m", gguf, "-t", THREADS, "-fa", "on", "-c", 4096, *flags)


def speed(model, llama_server, *files):
    with ours(model, "--quantization=int4") as int4, ours(files[0]) as from_file:
        for workloads, flags in LLAMA_FLAGS.items():
            with contextlib.ExitStack() as stack:
                servers = {"int4": int4, Path(files[0]).stem: from_file}
                for file in files:
                    peer = stack.enter_context(theirs(llama_server, file, flags))
                    servers[f"llama.cpp-{Path(file).stem}"] = peer
                targets = [f"{label}={server.url}" for label, server in servers.items()]
                command = [sys.executable, "-m", "tailrace", "bench", *targets]
                subprocess.run([*command, "--workload", workloads], check=True)


def start(model, llama_server, file):
    makers = {
        "int4": lambda: ours(model, "--quantization=int4"),
        "the file": lambda: ours(file),
        "llama.cpp": lambda: theirs(llama_server, file, LLAMA_FLAGS["decode,prompt"]),
    }
    starts = defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TAILRACE_CACHE_DIR"] = cache
        for _ in range(1 + NUM_STARTS):
            for name, make in makers.items():
                with make() as server:
                    starts[name].append(server)
        sizes = [path.stat().st_size for path in Path(cache, "weights").iterdir()]
    for name, (first, *later) in starts.items():
        seconds = statistics.median(each.seconds for each in later)
        peak = first.peak_bytes / 2**30
        print(f"{name}: first in {first.seconds:.1f} s and {peak:.2f} GiB, then in {seconds:.1f} s")
    print(f"The packed weights have {sorted(sizes)} bytes.")


def divergence(model, text_file, *files):
    """All run on the native kernels, so each figure includes the rounding of activations."""
    ops = load_ops("cpu", THREADS)
    exact = load_model(find(model), ops)
    models = {"int4": load_model(find(model), ops, quantization="int4")}
    models |= {Path(file).stem: load_model(find(file), ops) for file in files}
    torch.set_num_threads(1)
    text = " ".join(Path(text_file).read_text().split())
    ids = find(model).load_tokenizer().encode(text)
    assert len(ids) >= NUM_WINDOWS * WINDOW_TOKENS, "the text is too short"
    divergences = defaultdict(list)
    losses = defaultdict(list)
    for window in torch.tensor(ids).split(WINDOW_TOKENS)[:NUM_WINDOWS]:
        want = all_logits(exact, window.tolist()).log_softmax(-1)
        losses["16 bits"].append(torch.nn.functional.nll_loss(want[:-1], window[1:]))
        for name, each in models.items():
            got = all_logits(each, window.tolist()).log_softmax(-1)
            divergences[name].append((want.exp() * (want - got)).sum(-1).mean())
            losses[name].append(torch.nn.functional.nll_loss(got[:-1], window[1:]))
    for name, own_losses in losses.items():
        mean = torch.tensor(divergences.get(name, [0.0])).mean()
        print(f"{name}: KL {mean:.4f}, perplexity {torch.tensor(own_losses).mean().exp():.2f}")


FIGURES = {figure.__name__: figure for figure in (speed, start, divergence)}

if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[1] not in FIGURES:
        sys.exit(__doc__)
    FIGURES[sys.argv[1]](*sys.argv[2:])
