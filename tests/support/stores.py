"""KV stores for tests."""

from tailrace_engine.core.store_setup import run_probe
from tailrace_engine.kv_store.folder import Folder
from tailrace_engine.kv_store.store import KVStore
from tailrace_engine.messages import Drain, EngineInfo


class SteppedStore:
    """It has no threads, so its faults are seeded: it answers late, loses entries and misreads."""

    def __init__(self, rng, capacity):
        self.capacity = capacity
        self.rng = rng
        self.entries = {}
        self.tasks = []

    def step(self):
        while self.tasks:
            self.tasks.pop()()

    def has(self, key):
        return key in self.entries

    def read(self, key, num_blocks):
        assert len(self.entries[key]) == num_blocks
        return self.entries[key] if self.rng.random() < 0.95 else None

    def run(self, task):
        self.tasks.append(task)
        if self.rng.random() < 0.9:
            self.step()

    def put(self, key, entry):
        self.entries[key] = entry
        if len(self.entries) > self.capacity:
            del self.entries[self.rng.choice(list(self.entries))]

    def take_counts(self):
        return {}


def connect_folder(core, path, vocab_size, max_bytes=1 << 30, host_bytes=0):
    """Give a core a real store, which it waits for however busy the machine is."""
    config = core.scheduler.config
    probe = run_probe(core.runner, config, EngineInfo("", vocab_size, 512, 0))
    folder = Folder(path, probe.digest.encode(), block_bytes=probe.block_bytes, max_bytes=max_bytes)
    store = KVStore(folder, block_bytes=probe.block_bytes, host_bytes=host_bytes)
    core.scheduler.connect(store, seconds_per_token=1e6)
    core.scheduler.connector.observe_step = lambda num_tokens, seconds: None
    return folder


def drain(core):
    assert core.step([Drain()]).is_drained
