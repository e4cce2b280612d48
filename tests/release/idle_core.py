"""For each line of input, prints the milliseconds that a core takes for a step of 256 decodes.

The core runs as it does on a GPU, with overlap and padded batches, and each step's output is
pickled for the worker. But no kernel runs, and no graph is replayed. A release runs this file too.
"""

import pickle
import random
import sys
import time

import torch
from triton.runtime.interpreter import InterpretedFunction

from tailrace_engine import messages
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.gpu.backend import TritonOps
from tailrace_kernels.gpu.graphs import Graphs
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.settings import ModelSettings

IS_FIRST_RELEASE = hasattr(messages, "Add")  # it has other names for the same things
if IS_FIRST_RELEASE:
    from gc import freeze as resume_garbage_collection

    from tailrace_engine.startup import build_core
else:
    from tailrace_engine.core.build import build_core
    from tailrace_engine.core.main import resume_garbage_collection

NUM_REQUESTS = 256
NUM_STEPS = 64  # in each measurement
MAX_TOKENS = 7000


def skip_kernel(kernel, *_, **named):
    if "seeds" in named:  # the sampler's tokens must be valid
        named["out"].zero_()


def build_idle_core(folder):
    InterpretedFunction.run = skip_kernel
    settings = EngineSettings(
        backend="triton", max_num_batched_tokens=4096, kv_cache_memory_bytes=1 << 29
    )
    core, info = build_core(Checkpoint.find(folder, ModelSettings()), settings)
    core._overlap = 1
    logits = torch.zeros(NUM_REQUESTS, info.vocab_size)
    Graphs.__call__ = lambda graphs, count: logits[:1].expand(count, -1)
    TritonOps.linear = lambda ops, x, *_: logits[: len(x)]
    return core


def main(folder):
    core = build_idle_core(folder)
    step = core.turn if IS_FIRST_RELEASE else core.step
    add = messages.Add if IS_FIRST_RELEASE else messages.AddRequest
    pick = random.Random(0)
    sampling = messages.Sampling(max_tokens=MAX_TOKENS, temperature=1)
    prompts = [pick.choices(range(256), k=pick.randint(50, 500)) for _ in range(NUM_REQUESTS)]
    output = step([add(index, prompt, sampling) for index, prompt in enumerate(prompts)])
    while len(output.outputs) < NUM_REQUESTS:
        output = step()

    resume_garbage_collection()  # as the core's process does
    for _ in sys.stdin:
        began = time.perf_counter()
        for _ in range(NUM_STEPS):
            output = step()
            pickle.dumps(output, pickle.HIGHEST_PROTOCOL)
        seconds = time.perf_counter() - began
        assert [len(each.tokens) for each in output.outputs] == [1] * NUM_REQUESTS
        print(1000 * seconds / NUM_STEPS, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
