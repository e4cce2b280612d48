"""Runs a batch file's lines together, and writes their results in order."""

import asyncio
import hashlib
import itertools
from collections import deque

from tqdm import tqdm

from tailrace_gateway.apis.batch import Ticket, read_line, run_line
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.batch_files.input_file import InputFile, Line
from tailrace_gateway.batch_files.results import Results
from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_shared.errors import RequestError

WINDOW_LINES, WINDOW_BYTES = 1024, 16 << 20


class BatchRun:
    """A line's id and seed come from its text, so a run that is continued gives the same file."""

    def __init__(
        self, source: InputFile, results: Results, model_key: str, seed: int | None
    ) -> None:
        self._source, self._results = source, results
        self._salt = f"{model_key}:{seed}:".encode()
        self.done = results.resume(Ticket(None, self._digest(line)).id for line in source)
        self.failed = 0

    async def run(self, frontend: Frontend, made_with: Json) -> None:
        window: deque[tuple[asyncio.Task[bytes], int]] = deque()
        size = 0

        async def write_oldest() -> int:
            task, length = window.popleft()
            self._results.write(await task)
            self.done += 1
            progress.update()
            return length

        with tqdm(total=self._source.count, initial=self.done, unit=" lines") as progress:
            async with asyncio.TaskGroup() as tasks:
                for line in itertools.islice(self._source, self.done, None):
                    task = tasks.create_task(self._answer(frontend, line, made_with))
                    window.append((task, len(line.raw)))
                    size += len(line.raw)
                    while len(window) >= WINDOW_LINES or size > WINDOW_BYTES:
                        size -= await write_oldest()
                while window:
                    await write_oldest()

    async def _answer(self, frontend: Frontend, line: Line, made_with: Json) -> bytes:
        ticket = Ticket(None, self._digest(line), made_with)
        try:
            if line.problem:
                raise RequestError(line.problem)
            custom_id, job = read_line(line.raw)
            ticket = Ticket(custom_id, ticket.digest, made_with)
            return ticket.result(await run_line(frontend, ticket, job, Caller()))
        except RequestError as error:
            self.failed += 1
            return ticket.failure(error, f"line {line.number}: ")

    def _digest(self, line: Line) -> bytes:
        return hashlib.sha256(self._salt + line.raw).digest()
