"""One file and one line in the registry are enough to serve a family with a new kind of block."""

import shutil

import pytest
import torch

from tailrace.cli.plan import sizes
from tailrace.cli.settings import PlanSettings
from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.models import registry
from tailrace_engine.models.config import load_config
from tailrace_engine.models.loader import load_model
from tailrace_engine.settings import EngineSettings
from tailrace_kernels.backends import load_ops
from tailrace_shared.errors import StartupError
from tests.support.adapters import adapted_logits, save_adapter
from tests.support.checkpoints import edit_json, find, oracle_logits, save_model
from tests.support.engines import all_logits, generate, random_tokens
from tests.support.families import GPT2, VOCAB

TOKENS = random_tokens(60, VOCAB)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("openai-gpt"), "openai-gpt", GPT2)


@pytest.fixture(autouse=True)
def register(monkeypatch):
    family = "tests.engine.models.openai_gpt:OpenAIGPTLMHeadModel"
    monkeypatch.setitem(registry.FAMILIES, "openai-gpt", family)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_its_logits_match_transformers(folder, caplog, backend):
    model = load_model(find(folder), load_ops(backend, 1))
    assert not [record for record in caplog.records if record.name.startswith("tailrace")]
    want = oracle_logits(folder, TOKENS)
    torch.testing.assert_close(all_logits(model, TOKENS), want, atol=1e-3, rtol=0)


def test_a_core_generates_transformers_greedy_tokens(folder):
    settings = EngineSettings(
        kv_cache_dtype="float32", kv_cache_memory_bytes=2**20, max_num_batched_tokens=25
    )
    core, _ = build_core(find(folder), settings)
    generated = generate(core, [AddRequest(0, TOKENS, Sampling(max_tokens=8))])[0]
    logits = oracle_logits(folder, TOKENS + generated[:-1])
    assert generated == logits[-8:].argmax(-1).tolist()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_it_takes_adapters(folder, tmp_path):
    adapter = save_adapter(folder, tmp_path)
    model = load_model(find(folder), load_ops("cpu", 1), adapters=[str(adapter)])
    want = adapted_logits(folder, adapter, TOKENS)
    torch.testing.assert_close(all_logits(model, TOKENS, adapter=1), want, atol=1e-3, rtol=0)


def test_plan_measures_it(folder):
    width = GPT2["n_embd"]
    num_layers = GPT2["n_layer"]
    num_weights = num_layers * 12 * width**2 + (VOCAB + GPT2["n_positions"]) * width
    got = sizes(load_config(find(folder)), PlanSettings(dtype="float32"))
    assert got.weights == 4 * num_weights
    assert got.kv_per_token == 2 * 2 * num_layers * width


def test_its_own_check_refuses_a_config(folder, tmp_path):
    changed = shutil.copytree(folder, tmp_path / "changed")
    edit_json(changed / "config.json", afn="relu")
    with pytest.raises(StartupError, match="afn 'relu'"):
        load_model(find(changed), load_ops("cpu", 1))
