"""A batch's output file, which is also the record of how far it came."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import orjson

from tailrace_shared.errors import StartupError

OPENING = b'{"id":"batch_req_'


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_file = path.is_file() or not path.exists()  # and not a pipe or a terminal
        with self._errors():
            self._file = path.open("ab", buffering=0)
            if self._is_file:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def resume(self, ids: Iterator[str]) -> int:
        """Count the results of an earlier run, which must be for `ids`. Drops a line cut short."""
        done = size = 0
        if not self._is_file:
            return done
        with self._errors(), self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and OPENING.startswith(line[: len(OPENING)]):
                    break
                if id_of(line) != next(ids, ""):
                    raise StartupError(
                        f"line {done + 1} of {self._path} is not a result of this input and model: "
                        "remove the file, or name another with -o"
                    )
                done, size = done + 1, size + len(line)
            self._file.truncate(size)
        return done

    def write(self, result: bytes) -> None:
        rest = memoryview(result + b"\n")
        with self._errors():
            while rest:
                rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise StartupError(f"another run is writing {self._path}: wait for it") from None
        except OSError as error:
            raise StartupError(f"cannot write {self._path}: {error.strerror}") from error


def id_of(line: bytes) -> object:
    try:
        result = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    return result.get("id") if isinstance(result, dict) else None
