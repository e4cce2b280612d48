"""Keeps the results that finish ahead of their turn, in a database beside the output file."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from tailrace_shared.errors import StartupError

PENDING_VERSION = 1
SUFFIX = ".pending"


class PendingResults:
    """Each result is stored under its line's position, from 0. It survives a killed process."""

    def __init__(self, path: Path | None) -> None:
        """With no `path`, the results last only as long as this run."""
        self._path = path
        with self._translate_errors():
            self._db = sqlite3.connect(path or "", isolation_level=None)
            [(version,)] = self._db.execute("pragma user_version")
            [(num_tables,)] = self._db.execute("select count(*) from sqlite_master")
            if num_tables and version != PENDING_VERSION:
                raise StartupError(f"{path} is not in a format that this release reads: remove it")
            # With an exclusive lock, the log needs no shared memory, which NFS lacks.
            self._db.execute("pragma locking_mode = exclusive")
            self._db.execute("pragma journal_mode = wal")
            self._db.execute("pragma synchronous = normal")
            self._db.execute(f"pragma user_version = {PENDING_VERSION}")
            self._db.execute(
                "create table if not exists results (position integer primary key, line)"
            )

    def __len__(self) -> int:
        with self._translate_errors():
            [(count,)] = self._db.execute("select count(*) from results")
        return int(count)

    def get(self, position: int) -> bytes | None:
        with self._translate_errors():
            found = self._db.execute("select line from results where position = ?", [position])
            return next((bytes(line) for (line,) in found), None)

    def add(self, position: int, result: bytes) -> None:
        with self._translate_errors():
            self._db.execute("replace into results values (?, ?)", [position, result])

    def remove(self, position: int) -> None:
        with self._translate_errors():
            self._db.execute("delete from results where position = ?", [position])

    def keep_only(self, positions: range) -> None:
        with self._translate_errors():
            bounds = [positions.start, positions.stop]
            self._db.execute("delete from results where position < ? or position >= ?", bounds)

    def sync(self) -> None:
        """Make sure that the results would survive a power cut too."""
        with self._translate_errors():
            self._db.execute("pragma wal_checkpoint(full)")

    def close(self) -> None:
        is_empty = not len(self)
        self._db.close()
        if is_empty and self._path:
            self._path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StartupError(f"cannot use {self._path or 'a temporary file'}: {error}") from error
