"""Runs a batch file's lines together, and writes their results in order."""

import asyncio
import hashlib
import itertools
from collections import deque
from dataclasses import replace

from tqdm import tqdm

from tailrace_gateway.apis.batch import LineIdentity, read_line, run_line
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.batch_files.input_file import InputFile, Line
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError

# Limits on the lines that have started, and whose results are not yet written.
MAX_OPEN_LINES = 1024
MAX_OPEN_BYTES = 16 << 20


class BatchRun:
    """A line's id and seed come from its text, so a run that is continued gives the same file."""

    def __init__(
        self, lines: InputFile, results: Results, model_key: str, seed: int | None
    ) -> None:
        self._lines = lines
        self._results = results
        self._salt = f"{model_key}:{seed}:".encode()
        # `done` includes the results of an earlier run, and `failed` does not.
        self.done = results.resume(self._identify(line).result_id for line in lines)
        self.failed = 0

    async def run(self, frontend: Frontend, made_with: Json) -> None:
        """Run the lines that have no result yet. `made_with` goes into each new result."""
        open_lines: deque[tuple[Line, asyncio.Task[bytes]]] = deque()
        open_bytes = 0

        async def write_oldest() -> None:
            nonlocal open_bytes
            line, task = open_lines.popleft()
            self._results.write(await task)
            open_bytes -= len(line.raw)
            self.done += 1
            progress.update()

        with tqdm(total=self._lines.count, initial=self.done, unit=" lines") as progress:
            async with asyncio.TaskGroup() as tasks:
                for line in itertools.islice(self._lines, self.done, None):
                    task = tasks.create_task(self._answer(frontend, line, made_with))
                    open_lines.append((line, task))
                    open_bytes += len(line.raw)
                    while len(open_lines) >= MAX_OPEN_LINES or open_bytes > MAX_OPEN_BYTES:
                        await write_oldest()
                while open_lines:
                    await write_oldest()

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
            self.failed += 1
            return identity.encode_error(error, parsed, prefix=f"line {line.number}: ")

    def _identify(self, line: Line, made_with: Json | None = None) -> LineIdentity:
        digest = hashlib.sha256(self._salt + line.raw).digest()
        return LineIdentity(digest=digest, made_with=made_with)
