"""No state of the folder or of its disk changes an answer, or holds one up."""

import errno
import os
import random
import shutil
import stat
import threading
import time
from collections import Counter

import numpy as np
import pytest

from tailrace_engine.core.loop import EngineCore
from tailrace_engine.kv_store import folder as folder_module
from tailrace_engine.kv_store import store as store_module
from tailrace_engine.kv_store.folder import HEADER, SECTOR_BYTES, Folder
from tailrace_engine.kv_store.store import KVStore
from tailrace_engine.messages import AddRequest, Sampling
from tailrace_engine.scheduler.config import SchedulerConfig
from tailrace_engine.scheduler.scheduler import Scheduler
from tests.support.engines import answers, random_tokens
from tests.support.fakes import SLOT_BYTES, FakeRunner, expected_output
from tests.support.stores import drain

CONFIG = SchedulerConfig(num_blocks=30, block_size=4, max_num_seqs=4, max_num_batched_tokens=32)
BLOCK_BYTES = CONFIG.block_size * SLOT_BYTES
FILE_BYTES = SECTOR_BYTES
PROMPT = random_tokens(41, 1000)


class Engine:
    def __init__(self, path, max_bytes=1 << 20, host_bytes=0, seconds_per_token=1e6):
        self.folder = path and Folder(path, b"", block_bytes=BLOCK_BYTES, max_bytes=max_bytes)
        self.store = KVStore(self.folder, block_bytes=BLOCK_BYTES, host_bytes=host_bytes)
        self.core = EngineCore(Scheduler(CONFIG), FakeRunner(CONFIG, 1000))
        self.core.scheduler.connect(self.store, seconds_per_token)
        self.counts = Counter()

    def ask(self, prompt=PROMPT, *, flush=True):
        """Check the answer, and return the number of cached tokens."""
        add = AddRequest(0, prompt, Sampling(2))
        [answer] = answers(self.core, [add], self.counts)
        assert answer.tokens == expected_output(prompt, add.sampling, 1000)
        if flush:
            self.store.flush()
            self.counts.update(self.core.step().counts)
        return answer.num_cached_tokens


def files(path):
    return sorted(each for each in path.rglob("*") if not each.is_dir())


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def replace_with_a_pipe(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "empty": lambda path, _: path.write_bytes(b""),
    "half written": lambda path, _: path.write_bytes(path.read_bytes()[: HEADER.size + 9]),
    "zeroed by a power cut": lambda path, _: path.write_bytes(bytes(FILE_BYTES)),
    "a bit of the data": lambda path, _: flip_a_bit(path, HEADER.size + 9),
    "another version": lambda path, _: flip_a_bit(path, 5),
    "another entry": lambda path, other: shutil.copy(other, path),
    "a pipe": replace_with_a_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_written_again(tmp_path, damage):
    Engine(tmp_path).ask()
    DAMAGE[damage](*files(tmp_path)[:2])
    engine = Engine(tmp_path)
    assert engine.ask() < 40
    assert engine.counts["store_errors"] == 1
    assert Engine(tmp_path).ask() == 40


def test_a_folder_that_vanishes_is_made_again(tmp_path):
    engine = Engine(tmp_path / "store")
    engine.ask(PROMPT[::-1])
    shutil.rmtree(tmp_path / "store")
    engine.ask()
    assert Engine(tmp_path / "store").ask() == 40


def test_a_full_disk_leaves_no_file_and_logs_once(tmp_path, monkeypatch, caplog):
    def open_full_disk(descriptor, mode, buffering):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module.os, "fdopen", open_full_disk)
    engine = Engine(tmp_path)
    engine.ask()
    assert engine.counts["store_errors"] == 10
    assert not files(tmp_path)
    assert caplog.text.count("No space left on device") == 1


@pytest.mark.parametrize("method", ["has", "read", "write"])
def test_a_disk_that_hangs_holds_up_no_request(tmp_path, monkeypatch, method):
    monkeypatch.setattr(store_module, "MAX_PENDING_BYTES", 20 * BLOCK_BYTES)
    Engine(tmp_path).ask()
    engine = Engine(tmp_path, seconds_per_token=0.01)
    has_recovered = threading.Event()
    working = getattr(engine.folder, method)
    setattr(engine.folder, method, lambda *given: has_recovered.wait() and working(*given))
    for prompt in PROMPT, *(random_tokens(41, 1000, seed) for seed in range(1, 9)):
        engine.ask(prompt, flush=False)
    assert engine.counts["store_dropped_entries" if method == "write" else "store_timeouts"]

    has_recovered.set()
    engine.core.scheduler.connector._latest.done.wait()
    engine.core.scheduler.connector._seconds_per_token = 1e6
    assert engine.ask() == 40


def test_a_disk_that_is_slower_than_the_model_is_not_waited_for(tmp_path):
    Engine(tmp_path).ask()
    engine = Engine(tmp_path, seconds_per_token=0.001)
    read = engine.folder.read
    engine.folder.read = lambda *given: time.sleep(0.2) or read(*given)
    assert engine.ask() < 40
    assert engine.counts["store_timeouts"] == 1


def test_engines_keep_a_shared_folder_near_its_limit_and_spare_other_files(tmp_path):
    limit = 100 * FILE_BYTES
    engines = [Engine(tmp_path, limit), Engine(tmp_path, limit)]
    engines[0].ask()
    notes = [tmp_path / "notes", files(tmp_path)[0].with_name("notes")]
    for path in notes:
        path.touch()
    left_by_a_crash = notes[1].with_name(f"{'0' * 64}.0123.partial")
    left_by_a_crash.write_bytes(b"half")
    for seed in range(1, 60):
        random.Random(seed).choice(engines).ask(random_tokens(41, 1000, seed))
        assert sum(each.stat().st_size for each in files(tmp_path)) <= 1.1 * limit
    assert len(files(tmp_path)) > 80
    assert all(path.exists() for path in notes)
    assert not left_by_a_crash.exists()
    assert Engine(tmp_path).ask(random_tokens(41, 1000, 59)) == 40


def test_a_prefix_that_never_leaves_the_pool_stays_in_the_folder(tmp_path):
    engine = Engine(tmp_path, 100 * FILE_BYTES)
    for seed in range(1, 60):
        engine.ask(PROMPT[:20] + random_tokens(21, 1000, seed))
        time.sleep(0.002)  # a file's time is coarse
    assert Engine(tmp_path).ask() == 20


def test_only_the_owner_can_read_the_files(tmp_path):
    previous = os.umask(0)
    try:
        Engine(tmp_path).ask()
    finally:
        os.umask(previous)
    modes = {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    assert modes == {0o600, 0o700}


def test_the_host_tier_holds_the_latest_blocks_with_no_folder():
    engine = Engine(None, host_bytes=50 * BLOCK_BYTES)
    prompts = [random_tokens(41, 1000, seed) for seed in range(8)]
    assert [engine.ask(prompt) for prompt in prompts] == [0] * 8
    assert engine.ask(prompts[4]) == 40
    assert engine.counts["store_hit_tokens"] == 40
    assert engine.ask(prompts[0]) == 0


def test_a_stop_saves_the_blocks_of_requests_that_are_still_running(tmp_path):
    engine = Engine(tmp_path)
    engine.core.step([AddRequest(0, PROMPT, Sampling(50))])
    drain(engine.core)
    assert Engine(tmp_path).ask() == 32


def test_format_1_stays_readable(tmp_path):
    folder = Folder(tmp_path, b"identity", block_bytes=4, max_bytes=1000)
    name = "cd5b10e1045e9b0f432f8ab547f036c99865ff7f03c7129c38a5d6e49ae49de1"
    (tmp_path / "v1" / name[:2]).mkdir(parents=True)
    (tmp_path / "v1" / name[:2] / name).write_bytes(
        b"TRKV\1\0\0\0" + bytes.fromhex(name + "dac23237af37353342b702b313880f12") + b"abcdefgh"
    )
    assert np.stack(folder.read((-1, b"hash"), 2)).tobytes() == b"abcdefgh"
