"""The cache of packed weights never changes an answer, and never fails a start."""

import errno
import mmap
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch

from tailrace_engine.kv_cache import system_limits
from tailrace_engine.layers.shard import Shard
from tailrace_engine.loading.files import weight_cache
from tailrace_engine.loading.rounding import Rounding
from tailrace_engine.models.loader import load_model
from tailrace_kernels.cpu import CpuOps
from tailrace_shared.errors import StartupError
from tests.engine.quantized.gguf_files import quantize_matrices, rewrite
from tests.support.checkpoints import edit_tensors, find, save
from tests.support.engines import all_logits, random_tokens

TOKENS = random_tokens(12, 290)
LIMIT = 1 << 30


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def load(model, cache_bytes=LIMIT, **options):
    return load_model(find(model), CpuOps(1), cache_bytes=cache_bytes, **options)


def logits(model, cache_bytes=LIMIT, **options):
    return all_logits(load(model, cache_bytes, **options), TOKENS)


def from_the_cache(model, **options):
    with patch.object(Rounding, "apply", side_effect=AssertionError("a matrix was packed")):
        return logits(model, **options)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("gpt2", None),
        ("deepseek-v3", "int4"),
        ("gemma4-shared-kv", "int4"),
        ("gpt-oss", "fp8"),
        ("granite4", "int8"),
        ("qwen3-next", None),
    ],
)
def test_a_second_start_packs_nothing_and_has_the_same_bits(tmp_path, family, method):
    model = save(tmp_path / "model", family)
    first = logits(model, quantization=method)
    assert torch.equal(from_the_cache(model, quantization=method), first)


def test_a_gguf_file_of_mixed_types_is_cached_and_mapped_as_shared_pages(tmp_path, folder):
    model = rewrite("qwen3.5-moe", tmp_path / "a.gguf", change=quantize_matrices)
    assert torch.equal(logits(model), from_the_cache(model))
    loaded = load(model)
    [path] = folder.iterdir()
    [mapping] = [each for each in psutil.Process().memory_maps(False) if each.path == str(path)][:1]
    assert mapping.perms == "r--s"
    path.unlink()
    assert torch.equal(all_logits(loaded, TOKENS), logits(model, 0))


def test_mapped_weights_are_not_counted_as_available_memory(tiny, tmp_path, folder):
    load(tiny)
    [path] = folder.iterdir()
    loaded = load(tiny)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    del loaded
    for process in "12":  # which share the file's pages
        (tmp_path / "proc" / process).mkdir(parents=True)
        (tmp_path / "proc" / process / "maps").write_text("\n".join(lines))
    (tmp_path / "proc" / "meminfo").write_text("MemAvailable: 1000000 kB")
    taken = 1024 * 1000000 - system_limits.available_memory(tmp_path)
    assert taken == pytest.approx(path.stat().st_size, abs=mmap.PAGESIZE)


def test_other_weights_settings_or_code_get_an_entry_of_their_own(tiny, tmp_path, folder):
    model = shutil.copytree(tiny, tmp_path / "model")
    before = logits(model)
    for options in {"quantization": "int8"}, {"dtype": torch.float16}, {"shard": Shard(1, 2)}:
        load(model, **options)
    with patch.object(weight_cache, "build_digest", return_value="another"):
        load(model)
    assert len(list(folder.iterdir())) == 5

    path = model / "model.safetensors"
    status = path.stat()
    edit_tensors(model, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].neg_())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert torch.equal(logits(model), logits(model, 0))
    assert not torch.equal(logits(model), before)


def test_a_damaged_entry_is_made_again(tiny, folder, caplog):
    want = logits(tiny)
    [path] = folder.iterdir()
    whole = path.read_bytes()
    pick = random.Random(0)
    places = [*pick.sample(range(len(whole)), 3), *range(-32, 0, 8)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at:][1:] for at in places]
    for content in b"", whole[:9], whole[:-1], whole + b"\n", *flipped:
        path.unlink()
        path.write_bytes(content)
        caplog.clear()
        assert torch.equal(logits(tiny), want)
        assert "made again" in caplog.text
        assert path.read_bytes() == whole


def test_a_checkpoint_that_is_refused_is_refused_every_time(tiny, tmp_path, folder):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors.update(stray=torch.ones(2)))
    for _ in range(2):
        with pytest.raises(StartupError, match="stray"):
            load(model)
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_entry_makes_room(tiny, tmp_path, folder):
    a, b, c = (shutil.copytree(tiny, tmp_path / name) for name in "abc")
    load(a)
    [first] = folder.iterdir()
    limit = 5 * first.stat().st_size // 2
    load(b, limit)
    for path in folder.iterdir():
        os.utime(path, (0, int(path != first)))
    load(a, limit)
    load(c, limit)
    assert len(list(folder.iterdir())) == 2
    for model in a, c:
        from_the_cache(model)


def test_without_room_a_start_only_says_so(tiny, folder, monkeypatch, caplog):
    def assert_not_cached(cause, cache_bytes=LIMIT):
        caplog.clear()
        assert torch.equal(logits(tiny, cache_bytes), want)
        assert caplog.text.count("are not kept") == 1
        assert cause in caplog.text
        assert not folder.exists() or list(folder.iterdir()) == []

    want = logits(tiny, 0)
    assert_not_cached("larger than --weight-cache-bytes", 1000)
    with patch.object(weight_cache, "SPARE_DISK_BYTES", 1 << 60):
        assert_not_cached("the disk is too full")
    # The disk fills while the file is written.
    with patch("os.fdopen", lambda *_: Path("/dev/full").open("wb")):
        assert_not_cached(os.strerror(errno.ENOSPC))
    monkeypatch.setenv("TAILRACE_CACHE_DIR", str(tiny / "config.json"))
    assert_not_cached(os.strerror(errno.ENOTDIR))


def test_two_starts_at_once_leave_one_whole_entry(tiny, folder):
    meeting = threading.Barrier(2, timeout=60)
    commit = weight_cache.CacheWriter.commit

    def commit_together(writer):
        meeting.wait()
        commit(writer)

    with (
        patch.object(weight_cache.CacheWriter, "commit", commit_together),
        ThreadPoolExecutor() as pool,
    ):
        models = list(pool.map(load, [tiny, tiny]))
    assert len(list(folder.iterdir())) == 1
    for model in models:
        assert torch.equal(all_logits(model, TOKENS), from_the_cache(tiny))


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(folder):
    folder.mkdir(parents=True)
    partial = folder / f"a{weight_cache.PARTIAL_SUFFIX}"
    code = """if True:
        import fcntl, sys
        file = open(sys.argv[1], "w")
        fcntl.flock(file, fcntl.LOCK_EX)
        print(flush=True)
        input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", code, partial], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        os.utime(partial, (0, 0))
        weight_cache.evict(folder, LIMIT)
        assert partial.exists()
        writer.kill()
    weight_cache.evict(folder, LIMIT)
    assert not partial.exists()
