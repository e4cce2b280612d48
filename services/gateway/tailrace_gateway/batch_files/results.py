"""A batch's output file, which is also the record of how far the batch has got."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import orjson

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.batch_files.pending import SUFFIX, PendingResults
from tailrace_gateway.batch_files.totals import Totals, has_failed
from tailrace_shared.errors import StartupError

log = logging.getLogger(__name__)

RESULT_PREFIX = b'{"id":"batch_req_'
# The keys of a result's `made_with`, and what it means when one differs.
CAUSES = {
    "weights": "other weights or adapters, or another dtype or quantization",
    "template": "another chat template or parser",
    "generation_config": "another generation config",
}


class Results:
    """The file has the results in the input's order. Any that come early wait in `pending`."""

    def __init__(self, path: Path) -> None:
        self.count = 0  # of the results in the file
        self.totals = Totals()  # of those too
        # From the last result that has the field. Those of release 920afdb do not.
        self.made_with: Json = {}
        self._path = path
        is_new = not path.exists()
        self._is_file = is_new or path.is_file()  # as opposed to a pipe or a terminal
        self._retry_offset: int | None = None  # where the first result that is to be retried begins
        pending_path = None
        with self._translate_errors():
            self._file = path.open("ab", buffering=0)
            if self._is_file:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                pending_path = find_pending_path(path)
        self.pending = PendingResults(pending_path)
        if is_new:
            self.pending.keep_only(range(0))  # Whoever removed the output wants a fresh start.

    def resume(self, result_ids: Iterator[str], *, retries: bool = False) -> None:
        """Count an earlier run's results, which must have the first of `result_ids`, in order.

        A last result that was cut short is removed. With `retries`, only those before the first
        failure count, and a failed one may be of a line that has been corrected since.
        """
        if not self._is_file:
            return
        size = 0
        with self._translate_errors(), self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                begins_like_result = RESULT_PREFIX.startswith(line[: len(RESULT_PREFIX)])
                if begins_like_result and not line.endswith(b"\n"):
                    break
                result = parse_result(line)
                is_retried = retries and begins_like_result and has_failed(result)
                if result.get("id") != next(result_ids, "") and not is_retried:
                    raise self._foreign_line_error(number, result)
                if is_retried and self._retry_offset is None:
                    self._retry_offset = size
                if not is_retried:  # A failure may be retried with other settings.
                    self.made_with = result.get("made_with", self.made_with)
                if self._retry_offset is None:
                    self.count += 1
                    self.totals.add(result)
                size += len(line)
            self._file.truncate(size)

    def drop_failures(self) -> None:
        """Cut the file where `resume` stopped counting. The answers after that become pending."""
        if self._retry_offset is None:
            return
        with self._translate_errors(), self._path.open("rb") as file:
            file.seek(self._retry_offset)
            for position, line in enumerate(file, self.count):
                if not has_failed(parse_result(line)):
                    self.pending.add(position, line.rstrip(b"\n"))
            self.pending.sync()
            self._file.truncate(self._retry_offset)
        self._retry_offset = None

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
        self.count += 1
        self.totals.add(parse_result(result))

    def close(self) -> None:
        try:
            self.pending.close()
        finally:
            self._file.close()

    def _foreign_line_error(self, number: int, result: Json) -> StartupError:
        advice = "remove the file, or name another with -o"
        if has_failed(result):
            advice = f"add --retry-failed if you have corrected that line, or else {advice}"
        return StartupError(
            f"line {number} of {self._path} is not a result of this input and model: {advice}"
        )

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise StartupError(f"another run is writing {self._path}: wait for it") from None
        except OSError as error:
            raise StartupError(f"cannot write {self._path}: {error.strerror}") from error


def find_pending_path(output: Path) -> Path | None:
    real = output.resolve()
    if os.access(real.parent, os.W_OK):
        return real.with_name(real.name + SUFFIX)
    log.warning(
        "%s is read-only, so an interruption loses the lines that finished early.", real.parent
    )
    return None


def parse_result(line: bytes) -> Json:
    try:
        result = orjson.loads(line)
    except orjson.JSONDecodeError:
        return {}
    return result if isinstance(result, dict) else {}
