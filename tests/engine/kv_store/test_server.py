"""The store as an operator meets it: through flags, a stop, a restart and the metrics."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailrace_engine.core.build import build_core
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_shared.errors import StartupError
from tests.support.api import Api
from tests.support.checkpoints import find, save
from tests.support.drafts import add_mtp_head
from tests.support.engines import answers, random_tokens
from tests.support.families import VOCAB
from tests.support.processes import Service
from tests.support.stores import drain
from tests.support.tuning import fine_tune

PROMPT = random_tokens(200, VOCAB - 8)


def total(api, name):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


def test_two_ranks_with_drafts_find_a_tenants_prefix_after_a_restart(tmp_path):
    model = save(tmp_path / "model", "qwen3.5")
    add_mtp_head(model)
    flags = (
        *("--port=0", "--tensor-parallel-size=2", "--kv-store", tmp_path / "store"),
        *("--api-key", "first", "--api-key", "second"),
        *("--speculative-config", json.dumps({"method": "mtp", "adaptive": False})),
    )

    def ask(api, key):
        api.http.headers["authorization"] = f"Bearer {key}"
        answer = api.ask(prompt=PROMPT, max_tokens=20, ignore_eos=True, seed=1, logprobs=1)
        return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Service("serve", model, *flags) as server:
        want, _ = ask(Api(server.url), "first")
    with Service("serve", model, *flags) as server:
        api = Api(server.url)
        assert ask(api, "second") == (want, 0)
        assert ask(api, "first") == (want, 192)
        assert total(api, "vllm:external_prefix_cache_hits_total") == 192
        assert total(api, "vllm:spec_decode_num_draft_tokens_total") > 20
        assert "Traceback" not in server.output


def test_only_an_engine_with_the_same_results_gets_a_hit(tiny, tmp_path):
    def cached_tokens(model, **options):
        settings = EngineSettings(kv_store=str(tmp_path / "store"), threads=1, **options)
        core, _ = build_core(find(model), settings)
        core.scheduler.connector._seconds_per_token = 1e6  # however busy this machine is
        [answer] = answers(core, [AddRequest(0, PROMPT, Sampling(1))])
        drain(core)
        return answer.num_cached_tokens

    assert cached_tokens(tiny) == 0
    assert cached_tokens(fine_tune(tiny, tmp_path / "tuned")) == 0
    assert cached_tokens(tiny, quantization="int8") == 0
    assert cached_tokens(tiny, kv_cache_dtype="bfloat16") == 0
    assert cached_tokens(tiny, max_num_seqs=3, max_num_batched_tokens=64) == 192


def test_refusals(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--kv-store: cannot use"):
        build_core(find(tiny), EngineSettings(kv_store=str(tmp_path / "file")))
    with pytest.raises(StartupError, match="extend the prefix cache"):
        EngineSettings(kv_store="a", enable_prefix_caching=False)
    with pytest.raises(StartupError, match="--kv-store does not apply to an embedding model"):
        draft_card(find(tiny, runner="pooling"), EngineSettings(kv_store="a"))
