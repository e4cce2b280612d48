"""A batch's output file, which is also the record of how far it came."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import orjson

from tailrace_gateway.apis.encoding import Json
from tailrace_shared.errors import StartupError

OPENING = b'{"id":"batch_req_'
CAUSES = {
    "weights": "other weights or adapters, or another dtype or quantization",
    "template": "another chat template or parser",
    "generation_config": "another generation config",
}


class Results:
    def __init__(self, path: Path) -> None:
        self.made_with: Json = {}  # of the last result that says; the first release's do not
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
                result = parse_result(line)
                if result.get("id") != next(ids, ""):
                    raise StartupError(
                        f"line {done + 1} of {self._path} is not a result of this input and model: "
                        "remove the file, or name another with -o"
                    )
                self.made_with = result.get("made_with", self.made_with)
                done += 1
                size += len(line)
            self._file.truncate(size)
        return done

    def check(self, made_with: Json) -> None:
        """Refuse to put the answers of two models in one file."""
        changed = [name for name in CAUSES if made_with[name] != self.made_with.get(name)]
        if changed:
            raise StartupError(
                f"the results in {self._path} were made with {CAUSES[changed[0]]}: "
                "undo the change, remove the file, or name another with -o"
            )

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


def parse_result(line: bytes) -> Json:
    try:
        result = orjson.loads(line)
    except orjson.JSONDecodeError:
        return {}
    return result if isinstance(result, dict) else {}
