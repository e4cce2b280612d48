"""A batch's output file, which is also the record of how far the batch has got."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import orjson

from tailrace_gateway.apis.encoding import Json
from tailrace_shared.errors import StartupError

RESULT_PREFIX = b'{"id":"batch_req_'
# The keys of a result's `made_with`, and what it means when one differs.
CAUSES = {
    "weights": "other weights or adapters, or another dtype or quantization",
    "template": "another chat template or parser",
    "generation_config": "another generation config",
}


class Results:
    def __init__(self, path: Path) -> None:
        # From the last result that has the field. Those of release 920afdb do not.
        self.made_with: Json = {}
        self._path = path
        self._is_file = path.is_file() or not path.exists()  # as opposed to a pipe or a terminal
        with self._translate_errors():
            self._file = path.open("ab", buffering=0)
            if self._is_file:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def resume(self, result_ids: Iterator[str]) -> int:
        """Count an earlier run's results, which must have the first of `result_ids`, in order.

        A last result that was cut short is removed.
        """
        if not self._is_file:
            return 0
        num_results = 0
        size = 0
        with self._translate_errors(), self._path.open("rb") as file:
            for line in file:
                begins_like_result = RESULT_PREFIX.startswith(line[: len(RESULT_PREFIX)])
                if begins_like_result and not line.endswith(b"\n"):
                    break
                result = parse_result(line)
                if result.get("id") != next(result_ids, ""):
                    raise StartupError(
                        f"line {num_results + 1} of {self._path} is not a result of this input "
                        "and model: remove the file, or name another with -o"
                    )
                self.made_with = result.get("made_with", self.made_with)
                num_results += 1
                size += len(line)
            self._file.truncate(size)
        return num_results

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
        with self._translate_errors():
            while rest:
                rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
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
