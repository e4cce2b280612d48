"""The store's files. Any number of engines and models may share one folder, with no lock.

An entry is one file, `v1/NN/NAME`, where NAME is a hash of the engine's identity and the entry's
key, and NN is its first two digits. The file holds a `HEADER`, the blocks, and zeros up to a
multiple of 4 KiB. It is written under another name and then renamed. It is never synced, because
its checksum shows any damage.
"""

import contextlib
import fcntl
import mmap
import os
import re
import secrets
import struct
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tailrace_engine.kv_cache.prefixes import Key
from tailrace_engine.kv_store.fetch import Entry

FORMAT_VERSION = 1
MAGIC = b"TRKV"
HEADER = struct.Struct("<4sI32s16s")  # the magic, the version, the name, and XXH3-128 of the blocks
SECTOR_BYTES = 4096
FILE_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.partial)?")
# A sweep reads the whole folder, so it frees this share of the limit to put off the next one.
SWEPT_SHARE = 0.1


class DamagedError(OSError):
    pass


class StoredFile(NamedTuple):
    used_at: int
    size: int
    path: str


class Folder:
    """Its methods raise OSError. Only one thread may call `write` and `sweep`."""

    def __init__(self, path: Path, identity: bytes, *, block_bytes: int, max_bytes: int) -> None:
        self.path = path / f"v{FORMAT_VERSION}"
        self.max_bytes = max_bytes
        self._identity = identity
        self._block_bytes = block_bytes
        self._bytes_until_sweep = 0
        self._buffer = mmap.mmap(-1, SECTOR_BYTES)  # its address is aligned, for direct writes

    def file_bytes(self, num_blocks: int) -> int:
        size = HEADER.size + num_blocks * self._block_bytes
        return size + -size % SECTOR_BYTES

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.chmod(0o700)  # which also fails if it is another user's

    def has(self, key: Key) -> bool:
        return os.access(self._path(self._name(key)), os.F_OK)

    def read(self, key: Key, num_blocks: int) -> Entry | None:
        """Return None if there is no such entry. A damaged one is deleted."""
        name = self._name(key)
        path = self._path(name)
        data = np.empty((num_blocks, self._block_bytes), np.uint8)
        header = bytearray(HEADER.size)
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            size = os.readv(descriptor, [header, data.data])
        finally:
            os.close(descriptor)
        entry = list(data)
        if size != HEADER.size + data.nbytes or header != make_header(name, entry):
            path.unlink()
            raise DamagedError(f"{path} was damaged, and has been deleted")
        with contextlib.suppress(OSError):  # a disk that has become read-only still gives hits
            os.utime(path)
        return entry

    def write(self, key: Key, entry: Entry) -> int:
        """Return the bytes written. An entry that is there already is only marked as used."""
        name = self._name(key)
        path = self._path(name)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            return 0
        size = self.file_bytes(len(entry))
        if size > self.max_bytes:
            return 0
        if size > self._bytes_until_sweep:
            self.sweep(room_for=size)
        self._bytes_until_sweep -= size
        content = self._lay_out(make_header(name, entry), entry, size)
        try:
            write_file(path, content)
        except FileNotFoundError:  # its folder is new, or has been deleted
            self.create()
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_file(path, content)
        return size

    def sweep(self, room_for: int = 0) -> None:
        """Delete the files that were used longest ago, to make room for the next ones."""
        self._bytes_until_sweep = max(room_for, int(self.max_bytes * SWEPT_SHARE))
        files = sorted(self._list_files())
        excess = sum(file.size for file in files) + self._bytes_until_sweep - self.max_bytes
        for file in files:
            if excess <= 0:
                break
            Path(file.path).unlink(missing_ok=True)  # another engine may have been quicker
            excess -= file.size

    def _lay_out(self, header: bytes, entry: Entry, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._buffer = mmap.mmap(-1, size)
        content = np.frombuffer(self._buffer, np.uint8, size)
        padding = np.zeros(size - len(header) - len(entry) * self._block_bytes, np.uint8)
        np.concatenate([np.frombuffer(header, np.uint8), *entry, padding], out=content)
        return content.data

    def _list_files(self) -> Iterator[StoredFile]:
        for subfolder in self.path.glob("[0-9a-f][0-9a-f]/"):
            with os.scandir(subfolder) as files:
                for file in files:
                    if FILE_NAME.fullmatch(file.name):
                        with contextlib.suppress(FileNotFoundError):
                            status = file.stat()
                            yield StoredFile(status.st_mtime_ns, status.st_size, file.path)

    def _name(self, key: Key) -> bytes:
        group, block_hash = key
        return sha256(self._identity + struct.pack("<i", group) + block_hash).digest()

    def _path(self, name: bytes) -> Path:
        return self.path / f"{name[:1].hex()}/{name.hex()}"


def make_header(name: bytes, entry: Entry) -> bytes:
    checksum = xxhash.xxh3_128()
    for block in entry:
        checksum.update(block)
    return HEADER.pack(MAGIC, FORMAT_VERSION, name, checksum.digest())


def write_file(path: Path, content: memoryview) -> None:
    partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    # Filling the page cache would take CPU time from the model, and push out its mapped weights.
    # Direct writes only add speed, and not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
    try:
        with os.fdopen(descriptor, "wb", buffering=0) as file:
            if file.write(content) < len(content):
                raise OSError(f"{path} was cut short, so its disk may be full")
        partial.replace(path)
    except OSError:
        partial.unlink()
        raise
