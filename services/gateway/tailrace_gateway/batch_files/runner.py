"""Runs a batch file's lines together, and writes their results in order."""

import asyncio
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from tailrace_gateway.apis.batch import LineIdentity, read_line, run_line
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.batch_files.input_file import InputFile, Line
from tailrace_gateway.batch_files.results import Results, parse_result
from tailrace_gateway.batch_files.totals import has_failed
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError

# Limits on the lines that have started and have not finished.
MAX_OPEN_LINES = 1024
MAX_OPEN_BYTES = 16 << 20


class BatchRun:
    """A line's id and seed come from its text, so a run that is continued gives the same file."""

    def __init__(
        self,
        lines: InputFile,
        results: Results,
        model_key: str,
        seed: int | None,
        *,
        retries: bool = False,
    ) -> None:
        self._lines = lines
        self._results = results
        self._salt = f"{model_key}:{seed}:".encode()
        self._retries = retries
        self._num_open_lines = 0
        self._num_open_bytes = 0
        self._has_room = asyncio.Event()
        self.num_answered = 0  # in this run
        results.resume((self._identify(line).result_id for line in lines), retries=retries)

    @property
    def num_finished(self) -> int:
        return self._results.count + len(self._results.pending)

    async def run(self, frontend: Frontend, made_with: Json) -> None:
        """Run the lines that have no result yet. `made_with` goes into each new result."""
        results = self._results
        results.drop_failures()
        self._drop_stale_results(made_with)
        self._write_pending()
        with tqdm(total=self._lines.count, initial=self.num_finished, unit=" lines") as progress:
            async with asyncio.TaskGroup() as tasks:
                for position, line in self._remaining():
                    if position < results.count or results.pending.get(position):
                        continue
                    self._num_open_lines += 1
                    self._num_open_bytes += len(line.raw)
                    tasks.create_task(self._finish(position, line, frontend, made_with, progress))
                    await self._wait_for_room()

    def _remaining(self) -> Iterator[tuple[int, Line]]:
        return itertools.islice(enumerate(self._lines), self._results.count, None)

    def _drop_stale_results(self, made_with: Json) -> None:
        """An earlier run's pending result is stale if its line or its model has changed."""
        pending = self._results.pending
        pending.keep_only(range(self._results.count, self._lines.count))
        if not len(pending):
            return
        for position, line in self._remaining():
            stored = pending.get(position)
            if stored is None:
                continue
            result = parse_result(stored)
            is_same_line = result.get("id") == self._identify(line).result_id
            is_same_model = result.get("made_with", made_with) == made_with
            if not (is_same_line and is_same_model) or (self._retries and has_failed(result)):
                pending.remove(position)

    async def _wait_for_room(self) -> None:
        while self._num_open_lines >= MAX_OPEN_LINES or self._num_open_bytes > MAX_OPEN_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    async def _finish(
        self, position: int, line: Line, frontend: Frontend, made_with: Json, progress: "tqdm[Any]"
    ) -> None:
        result = await self._answer(frontend, line, made_with)
        if position == self._results.count:
            self._results.write(result)
            self._write_pending()
        else:
            self._results.pending.add(position, result)
        self.num_answered += 1
        self._num_open_lines -= 1
        self._num_open_bytes -= len(line.raw)
        self._has_room.set()
        progress.update()

    def _write_pending(self) -> None:
        """Write the results whose turn has come."""
        results = self._results
        while result := results.pending.get(results.count):
            results.write(result)
            results.pending.remove(results.count - 1)

    async def _answer(self, frontend: Frontend, line: Line, made_with: Json) -> bytes:
        identity = self._identify(line, made_with)
        parsed = None
        try:
            if line.problem:
                raise RequestError(line.problem)
            custom_id, parsed = read_line(line.raw)
            identity = replace(identity, custom_id=custom_id)
            return identity.encode_result(await run_line(frontend, identity, parsed, Caller()))
        except RequestError as error:
            return identity.encode_error(error, parsed, prefix=f"line {line.number}: ")

    def _identify(self, line: Line, made_with: Json | None = None) -> LineIdentity:
        digest = hashlib.sha256(self._salt + line.raw).digest()
        return LineIdentity(digest=digest, made_with=made_with)
