"""The store's tiers, host memory and a folder, and the two threads that use the folder."""

import logging
import queue
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable

from tailrace_engine.kv_cache.prefixes import Key
from tailrace_engine.kv_store.fetch import Entry
from tailrace_engine.kv_store.folder import Folder

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 512 << 20  # or the host tier's size, if that is more
SECONDS_BETWEEN_WARNINGS = 60


class KVStore:
    """Implements `fetch.Store`. Its threads are daemons, because a disk may hang for ever."""

    def __init__(self, folder: Folder | None, *, block_bytes: int, host_bytes: int = 0) -> None:
        self._folder = folder
        self._max_host_blocks = host_bytes // block_bytes
        max_disk_blocks = folder.max_bytes // folder.file_bytes(1) if folder else 0
        self.capacity = max(self._max_host_blocks, max_disk_blocks)
        self._max_pending_blocks = max(host_bytes, MAX_PENDING_BYTES) // block_bytes
        self._tasks = queue.SimpleQueue[Callable[[], None]]()
        self._next_warning = 0.0

        self._changed = threading.Condition()  # guards all that follows
        self._host: OrderedDict[Key, Entry] = OrderedDict()  # least recently used first
        self._num_host_blocks = 0
        # The writer takes all pending entries at once. So if it falls behind, the entries that it
        # does write are long runs of blocks, which a prefix needs.
        self._pending: dict[Key, Entry] = {}
        self._num_pending_blocks = 0
        self._writing: dict[Key, Entry] = {}
        self._counts = Counter[str]()

        threading.Thread(target=self._run_tasks, name="kv-store-reader", daemon=True).start()
        if folder:
            threading.Thread(
                target=self._write_entries, args=[folder], name="kv-store-writer", daemon=True
            ).start()

    def has(self, key: Key) -> bool:
        if self._find_in_memory(key):
            return True
        return self._folder is not None and self._folder.has(key)

    def read(self, key: Key, num_blocks: int) -> Entry | None:
        entry = self._find_in_memory(key)
        if entry or not self._folder:
            return entry
        try:
            entry = self._folder.read(key, num_blocks)
        except OSError as error:
            self._report(error)
        if entry:
            with self._changed:
                self._keep_on_host(key, entry)
        return entry

    def run(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)

    def put(self, key: Key, entry: Entry) -> None:
        with self._changed:
            self._keep_on_host(key, entry)
            if not self._folder or key in self._pending:
                return
            if self._num_pending_blocks >= self._max_pending_blocks:
                self._counts["store_dropped_entries"] += 1
                return
            self._pending[key] = entry
            self._num_pending_blocks += len(entry)
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending and not self._writing)

    def take_counts(self) -> dict[str, int]:
        with self._changed:
            counts = dict(self._counts)
            self._counts.clear()
        return counts

    def _find_in_memory(self, key: Key) -> Entry | None:
        with self._changed:
            if key in self._host:
                self._host.move_to_end(key)
            return self._host.get(key) or self._pending.get(key) or self._writing.get(key)

    def _keep_on_host(self, key: Key, entry: Entry) -> None:
        self._num_host_blocks += len(entry) - len(self._host.pop(key, ()))
        self._host[key] = entry
        while self._num_host_blocks > self._max_host_blocks:
            _, oldest = self._host.popitem(last=False)
            self._num_host_blocks -= len(oldest)

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get()()

    def _write_entries(self, folder: Folder) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
                self._writing = self._pending
                self._pending = {}
                self._num_pending_blocks = 0
            num_bytes = 0
            for key in self._writing:
                try:
                    num_bytes += folder.write(key, self._writing[key])
                except OSError as error:
                    self._report(error)
            with self._changed:
                self._counts["store_written_bytes"] += num_bytes
                self._writing = {}
                self._changed.notify_all()

    def _report(self, error: OSError) -> None:
        with self._changed:
            self._counts["store_errors"] += 1
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + SECONDS_BETWEEN_WARNINGS
            log.warning("The KV store skipped an entry, which will be computed instead: %s", error)
