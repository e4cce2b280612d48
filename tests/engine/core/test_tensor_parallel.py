"""Tensor parallelism, between CPU processes that are joined by gloo."""

import subprocess
import sys

import pytest

from tailrace_engine.layers.shard import Shard
from tailrace_engine.models.loader import checked_config
from tailrace_shared.errors import StartupError
from tests.support.adapters import save_dense_adapter
from tests.support.api import Api, sse_data
from tests.support.checkpoints import find, save
from tests.support.processes import Service, alive, wait_for

SPLIT_FAMILIES = [
    *("gpt2-four-heads", "one-kv-head", "llama-biased", "qwen3", "phi3", "gemma2"),
    *("qwen3.5", "qwen3.5-moe", "qwen3-next", "gemma4-shared-kv", "gemma4-moe"),
    *("mixtral", "granite-moe", "qwen3-moe", "gpt-oss", "deepseek-v3"),
    *("granite4", "nemotron-latent-moe", "lfm2"),
]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_two_ranks_give_one_ranks_logits_with_and_without_an_adapter(tmp_path):
    adapter_of_model = {}
    for family in SPLIT_FAMILIES:
        model = save(tmp_path / family, family)
        adapter_of_model[str(model)] = str(
            save_dense_adapter(model, tmp_path / f"{family}-adapter")
        )
    script = f"from tests.engine.core.two_ranks import compare; compare({adapter_of_model})"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_two_ranks_serve_and_a_dead_one_restarts_the_core(tiny):
    body = {"prompt": "a", "seed": 1, "max_tokens": 120, "ignore_eos": True, "stream": True}
    with Service("serve", tiny, "--port=0", "--tensor-parallel-size=2") as server:
        api = Api(server.url)
        assert api.texts(prompt="a", structured_outputs={"choice": ["river"]}) == ["river"]
        want = sse_data(api.post(**body).text)
        core, follower = server.children()
        with api.http.stream("POST", "/v1/completions", json=body) as response:
            pieces = response.iter_text()
            first_piece = next(pieces)
            follower.kill()
            got = sse_data(first_piece + "".join(pieces))
        assert [chunk["choices"] for chunk in got] == [chunk["choices"] for chunk in want]
        assert not alive(core)
        children = server.children()
        assert len(children) == 2  # the stream needed a new core and a new follower to finish
    wait_for(lambda: not any(map(alive, children)), 10)


def test_a_size_that_does_not_divide_the_heads_is_refused():
    message = r"size 4 .* 12 heads and 3 KV heads: use one of 1, 3, 6, 12"
    with pytest.raises(StartupError, match=message):
        Shard(rank=0, size=4).check(num_heads=12, num_kv_heads=3)


@pytest.mark.parametrize(
    ("family", "size", "message"),
    [
        ("olmo3", 2, "size 2 is not supported with OLMo 3"),
        ("qwen3.5", 6, "size 6 does not divide the 2 key heads of the gated delta net"),
        ("nemotron-h", 6, "size 6 does not divide the 2 groups of Mamba2 heads"),
    ],
)
def test_a_layer_that_cannot_be_split_is_named(tmp_path, family, size, message):
    with pytest.raises(StartupError, match=message):
        checked_config(find(save(tmp_path, family)), None, Shard(0, size), quantization=None)
