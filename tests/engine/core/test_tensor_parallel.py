"""Tensor parallelism, on gloo."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from tailrace_engine.core.build import build_runner
from tailrace_engine.core.tensor_parallel import Leader
from tailrace_engine.layers.shard import Shard
from tailrace_engine.messages import Sampling
from tailrace_engine.scheduler.plan import BlockTableUpdate, Chunk, NewRequest, StepPlan
from tailrace_engine.settings import EngineSettings
from tailrace_shared.errors import StartupError
from tests.support.adapters import save_adapter
from tests.support.api import Api, sse_data
from tests.support.checkpoints import find, save
from tests.support.processes import Service, alive, wait_for


def logits(runner, adapter):
    admission = NewRequest(0, list(range(5, 285, 7)), 40, Sampling(1, adapter=adapter))
    return runner.forward(
        StepPlan([admission], [BlockTableUpdate(0, 0, 0, [2, 0, 1])], [Chunk(0, 0, 40, 40)])
    )


def compare(model, *adapters):
    """In a process of its own, which can have only one process group."""
    settings = EngineSettings(
        kv_cache_dtype="float32", kv_cache_memory_bytes=2**26, lora_modules=adapters
    )
    build = partial(build_runner, find(model), settings)
    two, one = Leader(build, 2, "gloo"), build(Shard())[0]
    for adapter in range(len(adapters) + 1):
        torch.testing.assert_close(logits(two, adapter), logits(one, adapter), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "one-kv-head"])
def test_two_ranks_give_one_ranks_logits(tmp_path, name):
    arguments = [name]
    if name == "one-kv-head":
        model = save(tmp_path / "model", name)
        arguments = [str(model), f"a={save_adapter(model, tmp_path / 'adapter')}"]
    script = f"from tests.engine.core.test_tensor_parallel import compare; compare(*{arguments})"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_two_ranks_serve_and_a_dead_one_restarts_the_core(tiny):
    body = {"prompt": "a", "seed": 1, "max_tokens": 300, "ignore_eos": True, "stream": True}
    with Service("serve", tiny, "--port=0", "--tensor-parallel-size=2") as server:
        api = Api(server.url)
        assert api.texts(prompt="a", structured_outputs={"choice": ["river"]}) == ["river"]
        want = sse_data(api.post(**body).text)
        core, follower = server.children()
        with api.http.stream("POST", "/v1/completions", json=body) as response:
            text = next(pieces := response.iter_text())
            follower.kill()
            got = sse_data(text + "".join(pieces))
        assert [chunk["choices"] for chunk in got] == [chunk["choices"] for chunk in want]
        assert not alive(core)
        children = server.children()
    wait_for(lambda: not any(map(alive, children)), 10)


def test_a_size_that_does_not_divide_the_heads():
    with pytest.raises(
        StartupError, match=r"size 4 .* 12 heads and 3 KV heads: use one of 1, 3, 6, 12"
    ):
        Shard(0, 4).check(12, 3)
