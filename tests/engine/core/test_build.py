import psutil
import pytest

from tailrace_engine.core.build import build_core
from tailrace_engine.kv_cache import system_limits
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.model_card import draft_card
from tailrace_shared.errors import StartupError
from tests.support.checkpoints import edit_json, find, save

BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, padded size, bytes


def capacity(tiny, **settings):
    return build_core(find(tiny), EngineSettings(**settings))[1]


def test_the_pool_is_touched_only_as_it_is_used(tiny):
    before = psutil.Process().memory_info().rss
    core, sizes = build_core(find(tiny), EngineSettings(kv_cache_memory_bytes=2**31))
    assert sum(cache.blocks[:-1].nbytes for cache in core.runner.caches) == 2**31
    assert sizes.kv_bytes_per_token == BYTES_PER_TOKEN
    assert psutil.Process().memory_info().rss - before < 2**27


def test_a_float32_cache_takes_twice_the_room(tiny):
    assert capacity(tiny, kv_cache_dtype="float32").kv_bytes_per_token == 2 * BYTES_PER_TOKEN


def test_the_default_context_shrinks_to_the_pool_and_says_so(tiny):
    sizes = capacity(tiny, kv_cache_memory_bytes=64 * BYTES_PER_TOKEN)
    assert sizes.max_model_len == 64
    assert "--kv-cache-memory-bytes" in sizes.note


def test_without_chunking_a_step_holds_the_whole_context(tiny):
    sizes = capacity(tiny, enable_chunked_prefill=False, max_model_len=600)
    assert sizes.max_num_batched_tokens == 600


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
        capacity(tiny, **settings)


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


V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": "5000",
    "sys/fs/cgroup/pod/memory.current": "3000",
    "sys/fs/cgroup/pod/memory.stat": "anon 2500\ninactive_file 500",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_cgroup_limits_count(tmp_path, files):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 1000 kB\n")
    assert system_limits.available_memory(tmp_path) == 1_024_000
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (system_limits.available_memory(tmp_path), system_limits.available_cores(tmp_path)) == (
        2500,
        1,
    )
