"""Reads a batch file, however it was saved, without holding it in memory."""

import codecs
import io
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from tailrace_gateway.apis.batch import read_line
from tailrace_shared.errors import RequestError, StartupError, first_line

# What editors and other tools may leave around a line.
PADDING = " \t\r\n\f\v\ufeff\xa0\x00\x1a"
# Bytes that cannot be decoded become a lone surrogate. That cannot be encoded again, so such
# bytes fail only their own line.
MARK_BAD_BYTES = "tailrace.mark"
codecs.register_error(MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    number: int
    raw: bytes  # in UTF-8, whatever the file's encoding
    problem: str | None = None  # why it could not be read as text


def read_lines(file: TextIO, max_length: int) -> Iterator[Line]:
    """Yield the lines that are not blank. A line that is too long is never held whole."""
    number = 0
    while text := file.readline(max_length + 1):
        number += 1
        if len(text) > max_length:
            while text and not text.endswith("\n"):
                text = file.readline(max_length)
            yield Line(number, b"", f"it is longer than {max_length} characters")
            continue
        text = text.strip(PADDING)
        if not text:
            continue
        try:
            yield Line(number, text.encode())
        except UnicodeEncodeError:
            yield Line(number, b"", f"it is not valid {file.encoding}; save the file as UTF-8")


class InputFile:
    """The whole file is checked and copied to a temporary database first, so it may be a pipe."""

    def __init__(self, path: Path, max_length: int) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("create table lines (number integer primary key, raw, problem, id unique)")
        self.count = 0
        try:
            with path.open("rb") as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                text_file = io.TextIOWrapper(file, encoding, errors=MARK_BAD_BYTES)
                for line in read_lines(text_file, max_length):
                    self._add(line)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot read {path}: {first_line(error)}") from error

    def __iter__(self) -> Iterator[Line]:
        rows = self._db.execute("select number, raw, problem from lines order by number")
        return map(Line._make, rows)

    def close(self) -> None:
        self._db.close()

    def _add(self, line: Line) -> None:
        custom_id: str | None
        try:
            custom_id, _ = read_line(line.raw)
        except RequestError:
            custom_id = None  # The line gets its error as its result, when it is run.
        try:
            self._db.execute("insert into lines values (?, ?, ?, ?)", (*line, custom_id))
        except sqlite3.IntegrityError:
            [(first,)] = self._db.execute("select number from lines where id = ?", [custom_id])
            raise StartupError(
                f"lines {first} and {line.number} both have the custom_id {custom_id!r}: "
                "each line needs its own"
            ) from None
        self.count += 1
