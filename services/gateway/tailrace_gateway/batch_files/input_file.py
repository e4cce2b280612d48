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

PADDING = " \t\r\n\f\v\ufeff\xa0\x00\x1a"
# A lone surrogate cannot be encoded again, so bytes that are not text fail only their own line.
codecs.register_error("tailrace.mark", lambda error: ("\udcff", error.end))


class Line(NamedTuple):
    number: int
    raw: bytes
    problem: str | None  # why it could not be read as text


def read_lines(text: TextIO, longest: int) -> Iterator[Line]:
    number = 0
    while piece := text.readline(longest + 1):
        number += 1
        if len(piece) > longest:
            while piece and not piece.endswith("\n"):
                piece = text.readline(longest)
            yield Line(number, b"", f"it is longer than {longest} characters")
        elif piece := piece.strip(PADDING):
            try:
                yield Line(number, piece.encode(), None)
            except UnicodeEncodeError:
                yield Line(number, b"", f"it is not valid {text.encoding}; save the file as UTF-8")


class InputFile:
    """The whole file is checked and copied to a temporary database first, so it may be a pipe."""

    def __init__(self, path: Path, longest: int) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("create table lines (number integer primary key, raw, problem, id unique)")
        self.count = 0
        try:
            with path.open("rb") as file:
                encoding = json.detect_encoding(file.peek(4)[:4])
                for line in read_lines(io.TextIOWrapper(file, encoding, "tailrace.mark"), longest):
                    self._add(line)
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot read {path}: {first_line(error)}") from error

    def __iter__(self) -> Iterator[Line]:
        rows = self._db.execute("select number, raw, problem from lines order by number")
        return map(Line._make, rows)

    def close(self) -> None:
        self._db.close()

    def _add(self, line: Line) -> None:
        try:
            custom_id: str | None = read_line(line.raw)[0]
        except RequestError:
            custom_id = None
        try:
            self._db.execute("insert into lines values (?, ?, ?, ?)", (*line, custom_id))
        except sqlite3.IntegrityError:
            [(first,)] = self._db.execute("select number from lines where id = ?", [custom_id])
            raise StartupError(
                f"lines {first} and {line.number} both have the custom_id {custom_id!r}: "
                "each line needs its own"
            ) from None
        self.count += 1
