"""`python -m tests.gpu.variants` prints the kernel variants that start-up leaves for a request.

Engines start as they really do, and then serve random traffic. Triton specializes each launch, but
nothing is compiled or run, so every token is the same.
"""

import json
import random
from dataclasses import replace
from unittest.mock import patch

import torch

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_kernels import backends
from tailrace_kernels.gpu.backend import TritonOps
from tests.gpu import families, offline
from tests.gpu.stages.models import SPECULATION
from tests.gpu.target import Target
from tests.support.checkpoints import find
from tests.support.engines import random_tokens

TOKEN = 5
SAMPLINGS = [
    Sampling(3),
    Sampling(9, temperature=1, top_p=0.9, top_k=5, logprobs=2),
    Sampling(5, prompt_logprobs=1, presence_penalty=1),
    Sampling(4, bad_words=((7,),)),
]
SETTINGS = EngineSettings(
    backend="triton",
    dtype="bfloat16",
    kv_cache_dtype="bfloat16",
    max_model_len=700,
    max_num_seqs=21,
    max_num_batched_tokens=1100,
    kv_cache_memory_bytes=1 << 24,
)
OPTIONS = {
    "dense": {"quantization": "int4", "speculative_config": SPECULATION, "max_num_seqs": 3},
    "windowed": {"deterministic": True},
    "experts": {"quantization": "int8", "enforce_eager": True},
    "recurrent": {"max_num_batched_tokens": 83},
    "latent": {"enforce_eager": True},
}


def serve_random_traffic(core, num_adapters):
    pick = random.Random(0)
    next_id = 0
    for _ in range(60):
        commands = []
        for _ in range(pick.choice([0, 0, 0, 0, 0, 1, 1, 2, 19])):
            prompt = random_tokens(pick.choice([1, 2, 15, 17, 70, 131, 650]), 256, next_id)
            sampling = replace(pick.choice(SAMPLINGS), adapter=pick.randint(0, num_adapters))
            commands.append(AddRequest(next_id, [*prompt, TOKEN, TOKEN], sampling))
            next_id += 1
        core.step(commands)
    while core.busy:
        core.step()


def count_variants(target, family):
    folder = families.checkpoint(target, family)
    adapters = (f"tuned={families.adapter(folder)[0]}",) if family == "dense" else ()
    settings = replace(SETTINGS, **OPTIONS[family], lora_modules=adapters)
    with offline.launched_variants(target.card.arch) as variants:
        core, _ = build_core(find(folder), settings)
        warmed = set(variants)
        variants.clear()
        serve_random_traffic(core, len(adapters))
    return {"used": len(variants), "cold": sorted(variants - warmed)}


def main():
    target = Target.find(is_rehearsal=True)
    launch_sampler = TritonOps.sample

    def sample(*arguments):
        return launch_sampler(*arguments).fill_(TOKEN)

    with (
        patch.object(backends, "triton_device", return_value=torch.device("cpu")),
        patch.object(TritonOps, "sample", sample),
    ):
        print(json.dumps({family: count_variants(target, family) for family in OPTIONS}))


if __name__ == "__main__":
    main()
