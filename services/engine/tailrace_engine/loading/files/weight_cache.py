"""Keeps a model's packed matrices in a file, which later starts map into memory.

A file holds the tensors, then an index in JSON, then a footer. It is written under another name and
renamed when it is whole, so neither a kill nor a second start at the same time can spoil it. The
cache never fails a start: whatever goes wrong, the weights are packed as if there were none.
"""

import fcntl
import json
import logging
import mmap
import os
import shutil
import struct
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from tailrace_engine.kv_cache.system_limits import WEIGHTS_SUFFIX
from tailrace_kernels.memory import CACHE_LINE, HUGE_PAGE
from tailrace_kernels.ops import Layout, Ops, dtype_name
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.derived_files import cache_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOOTER = struct.Struct("<8sQQQ")  # MAGIC, FORMAT_VERSION, where the index starts, the checksum
MAGIC = b"tailrace"
PARTIAL_SUFFIX = ".partial"
SPARE_DISK_BYTES = 1 << 30  # the cache leaves at least this much of its disk free
UNLOCKED_SECONDS = 10  # a new partial file may not be locked yet


class WeightCache:
    """This one holds nothing, and keeps nothing."""

    is_hit = False
    is_writing = False

    def find(self, key: str) -> Layout | None:
        return None

    def add(self, key: str, layout: Layout) -> None:
        """Keep a matrix. It may be called only while `is_writing`."""


class CacheReader(WeightCache):
    is_hit = True

    def __init__(self, path: Path) -> None:
        """Raise OSError or ValueError unless the file is whole."""
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with suppress(AttributeError, OSError):  # huge pages only add speed
            pages.madvise(mmap.MADV_HUGEPAGE)
        content = memoryview(pages)[: -FOOTER.size]
        if not content:
            raise ValueError("it is cut short")
        magic, version, index_start, checksum = FOOTER.unpack(pages[-FOOTER.size :])
        if (magic, version, checksum) != (MAGIC, FORMAT_VERSION, xxhash.xxh3_64_intdigest(content)):
            raise ValueError("its checksum is wrong")
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            self._bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self._index: dict[str, Layout] = json.loads(
            bytes(content[index_start:]), object_hook=self._decode
        )

    def find(self, key: str) -> Layout | None:
        return self._index.get(key)

    def _decode(self, entry: dict[str, Any]) -> object:
        if "bytes" not in entry:
            return entry
        start, stop = entry["bytes"]
        return self._bytes[start:stop].view(getattr(torch, entry["dtype"])).view(entry["shape"])


class CacheWriter(WeightCache):
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        descriptor, name = tempfile.mkstemp(PARTIAL_SUFFIX, dir=path.parent)
        self._partial = Path(name)
        self._file = os.fdopen(descriptor, "wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)  # until this process ends, however it does
        self._size = 0
        self._unwritten = bytearray()
        self._checksum = xxhash.xxh3_64()
        self._index: dict[str, object] = {}
        self.is_writing = True

    def add(self, key: str, layout: Layout) -> None:
        assert key not in self._index, f"two matrices have the key {key}"
        with self._or_give_up():
            self._index[key] = json.loads(json.dumps(layout, default=self._write_tensor))

    def commit(self) -> None:
        with self._or_give_up():
            index_start = self._size
            self._write(json.dumps(self._index).encode())
            footer = MAGIC, FORMAT_VERSION, index_start, self._checksum.intdigest()
            self._file.write(self._unwritten + FOOTER.pack(*footer))
            self._file.flush()
            self._partial.replace(self._path)
            evict(self._path.parent, self._max_bytes)

    def close(self) -> None:
        self.is_writing = False
        with suppress(OSError):
            self._partial.unlink(missing_ok=True)
        with suppress(OSError):
            self._file.close()

    def _write_tensor(self, tensor: Tensor) -> dict[str, Any]:
        self._write(bytes(-self._size % CACHE_LINE))
        start = self._size
        self._write(tensor.view(-1).view(torch.uint8).numpy().data)
        span = [start, self._size]
        return {"bytes": span, "dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}

    def _write(self, data: bytes | memoryview) -> None:
        if self._size + len(data) + FOOTER.size > self._max_bytes:
            raise OSError("they are larger than --weight-cache-bytes")
        self._checksum.update(data)
        self._size += len(data)
        self._unwritten += data
        # What is written as whole huge pages can be mapped as such, which makes decoding faster.
        whole_pages = len(self._unwritten) // HUGE_PAGE * HUGE_PAGE
        self._file.write(self._unwritten[:whole_pages])
        del self._unwritten[:whole_pages]

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_not_cached(self._path.parent, error)
            self.close()


@contextmanager
def open_cache(
    checkpoint: Checkpoint, ops: Ops[Any], recipe: object, weight_bytes: int, max_bytes: int
) -> Iterator[WeightCache]:
    """`recipe` is whatever decides the packed weights, beyond the files and the build.

    `weight_bytes` is about their size. New ones are kept only if the context ends with no error.
    """
    if not (max_bytes and ops.layout_name):
        yield WeightCache()
        return
    files = [identify(path) for path in checkpoint.weight_files()]
    key = json.dumps([FORMAT_VERSION, build_digest(), ops.layout_name, files, recipe])
    path = cache_folder("weights") / (xxhash.xxh3_128_hexdigest(key.encode()) + WEIGHTS_SUFFIX)
    weight_cache = try_reading(path) or try_writing(path, weight_bytes, max_bytes) or WeightCache()
    if not isinstance(weight_cache, CacheWriter):
        yield weight_cache
        return
    try:
        yield weight_cache
        if weight_cache.is_writing:
            weight_cache.commit()
    finally:
        weight_cache.close()


def try_reading(path: Path) -> CacheReader | None:
    try:
        reader = CacheReader(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        log.warning(
            "The cached weights in %s are unusable (%s), so they are made again.", path, error
        )
        return None
    with suppress(OSError):
        path.touch()  # so that it is the last to be evicted
    return reader


def try_writing(path: Path, weight_bytes: int, max_bytes: int) -> CacheWriter | None:
    folder = path.parent
    try:
        if weight_bytes > max_bytes:
            raise OSError("they are larger than --weight-cache-bytes")
        folder.mkdir(parents=True, exist_ok=True)
        evict(folder, max_bytes - weight_bytes)
        if shutil.disk_usage(folder).free < weight_bytes + SPARE_DISK_BYTES:
            raise OSError("the disk is too full")
        return CacheWriter(path, max_bytes)
    except OSError as error:
        warn_not_cached(folder, error)
        return None


def warn_not_cached(folder: Path, error: OSError) -> None:
    log.warning(
        "The packed weights are not kept in %s, so each start packs them: %s.", folder, error
    )


def evict(folder: Path, max_bytes: int) -> None:
    """Delete what killed processes left, and then the least recently used files beyond the limit.

    A process that has mapped a file keeps its pages. Others may be deleting the same files.
    """
    for partial in folder.glob(f"*{PARTIAL_SUFFIX}"):
        with suppress(FileNotFoundError, BlockingIOError), partial.open("rb") as file:
            if time.time() - partial.stat().st_mtime > UNLOCKED_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
    entries = []
    for path in folder.glob(f"*{WEIGHTS_SUFFIX}"):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > max_bytes:
            path.unlink(missing_ok=True)


def identify(path: Path) -> list[object]:
    """No program can change a file and keep its ctime."""
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@cache
def build_digest() -> str:
    """A hash of all the code that reads, rounds or lays out weights."""
    digest = xxhash.xxh3_128(torch.__version__.encode())
    for name in "_tailrace_cpu", "tailrace_kernels", "tailrace_engine", "tailrace_shared":
        spec = find_spec(name)
        assert spec is not None
        origin = Path(str(spec.origin))
        is_package = spec.submodule_search_locations is not None
        for path in sorted(origin.parent.rglob("*.py")) if is_package else [origin]:
            digest.update(path.read_bytes())
    return digest.hexdigest()
