from dataclasses import replace
from functools import partial

import psutil
import pytest

from tailrace_engine.core.build import build_core
from tailrace_engine.core.process import spawn
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.launch import ModelCoreFactory
from tailrace_engine.worker.model_card import draft_card
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import edit_json, find, save
from tests.support.core_tasks import load_with_transformers

BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, padded size, bytes


def engine_info(tiny, **settings):
    return build_core(find(tiny), EngineSettings(**settings))[1]


def test_the_pool_is_touched_only_as_it_is_used(tiny):
    before = psutil.Process().memory_info().rss
    core, info = build_core(find(tiny), EngineSettings(kv_cache_memory_bytes=2**31))
    assert sum(cache.blocks[:-1].nbytes for cache in core.runner.caches) == 2**31
    assert info.kv_bytes_per_token == BYTES_PER_TOKEN
    assert psutil.Process().memory_info().rss - before < 2**27


def test_a_float32_cache_takes_twice_the_room(tiny):
    assert engine_info(tiny, kv_cache_dtype="float32").kv_bytes_per_token == 2 * BYTES_PER_TOKEN


def test_the_default_context_shrinks_to_the_pool_and_says_so(tiny):
    info = engine_info(tiny, kv_cache_memory_bytes=64 * BYTES_PER_TOKEN)
    assert info.max_model_len == 64
    assert "--kv-cache-memory-bytes" in info.note


def test_without_chunking_a_step_holds_the_whole_context(tiny):
    info = engine_info(tiny, enable_chunked_prefill=False, max_model_len=600)
    assert info.max_num_batched_tokens == 600


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"max_model_len": 65, "kv_cache_memory_bytes": 64 * BYTES_PER_TOKEN},
            "lower --max-model-len to 64 or "
            f"raise --kv-cache-memory-bytes to {80 * BYTES_PER_TOKEN}",
        ),
        ({"kv_cache_memory_bytes": 5}, "holds 0 tokens"),
        ({"kv_cache_memory_bytes": 2**60}, "lower --kv-cache-memory-bytes"),
        ({"max_model_len": 9000}, "at most 8192"),
        ({"block_size": 24}, "--block-size.*power of two"),
        ({"max_num_seqs": 0}, "--max-num-seqs must be at least 1"),
    ],
)
def test_settings_that_cannot_work(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        engine_info(tiny, **settings)


def test_generation_config_gives_defaults_and_eos_ids(tmp_path):
    config = save(tmp_path, "llama3") / "generation_config.json"
    edit_json(config, eos_token_id=[5, 9], temperature=0.6, top_k=20)
    own, plain = (
        draft_card(find(tmp_path), EngineSettings(generation_config=source))
        for source in ("auto", "vllm")
    )
    assert (own.defaults.temperature, own.defaults.top_k) == (0.6, 20)
    assert not plain.defaults.ListFields()
    assert own.eos_token_ids == plain.eos_token_ids == [0, 5, 9]


def test_the_cores_process_can_use_transformers_models(tiny):
    process, link = spawn(partial(load_with_transformers, tiny))
    with link:
        assert process.wait(timeout=200) == 0


def test_a_restarted_core_gets_the_pool_of_the_one_before(tmp_path):
    factory = ModelCoreFactory(find(save(tmp_path, "qwen2-windowed")), EngineSettings())
    small = replace(factory, settings=EngineSettings(kv_cache_memory_bytes=99_999))
    _, first = small(None)
    assert factory(first)[1] == first
