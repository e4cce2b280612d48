"""Servers take turns, so that a machine's drift touches them all alike."""

import asyncio
import contextlib
import os
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tailrace.bench import output
from tailrace.bench.load import Run, measure
from tailrace.bench.settings import BenchSettings
from tailrace.bench.workloads import Workload, chosen
from tailrace.client import Client, ServerError
from tailrace_shared.errors import StartupError

WARM_UP = Workload("warm-up", 4, 4, 32, 8)


def run(urls: list[str], settings: BenchSettings) -> None:
    workloads = chosen(settings)
    if settings.plot and Path(settings.plot).suffix not in (".svg", ".png"):
        raise StartupError("--plot must name a .svg or .png file")
    for path in filter(None, (settings.json, settings.plot)):
        if not os.access(Path(path).parent, os.W_OK) or Path(path).is_dir():
            raise StartupError(f"cannot write {path}: name a file in a folder that exists")
    try:
        rows = asyncio.run(take_turns(urls, workloads, settings))
    except ServerError as error:
        raise StartupError(str(error)) from error
    output.write(rows, settings)
    if failed := sum(row["failed"] for row in rows):
        first = next(row["first_error"] for row in rows if row["failed"])
        raise StartupError(f"{failed} requests failed and were not timed; the first: {first!r}")


async def take_turns(
    urls: list[str], workloads: list[Workload], settings: BenchSettings
) -> list[output.Row]:
    seed = os.urandom(4).hex() if settings.seed is None else settings.seed
    rows = []
    async with contextlib.AsyncExitStack() as stack:
        servers = []
        for each in urls:
            label, _, url = each.partition("=")
            client = await stack.enter_async_context(
                contextlib.aclosing(Client(url or label, settings.api_key))
            )
            servers.append((label, client, model := settings.model or await client.first_model()))
            await measure(client, model, WARM_UP, settings, f"{seed}")
        for workload in workloads:
            runs: list[list[Run]] = [[] for _ in servers]
            for turn in range(settings.repeats):
                for own, (label, client, model) in zip(runs, servers, strict=True):
                    print(f"{workload.name}, turn {turn + 1}: {label}", file=sys.stderr)
                    own.append(
                        await measure(client, model, workload, settings, f"{seed}{workload}{turn}")
                    )
            for own, (label, _, _) in zip(runs, servers, strict=True):
                rows.append(
                    {"server": label, **asdict(workload), "rate": settings.rate, **summary(own)}
                )
    return rows


def summary(runs: list[Run]) -> dict[str, Any]:
    figures, errors = [each.figures() for each in runs], [e for each in runs for e in each.errors]
    names = dict.fromkeys(name for each in figures for name in each)
    medians = {n: statistics.median(each[n] for each in figures if n in each) for n in names}
    return {
        **medians,
        "failed": len(errors),
        "first_error": next(iter(errors), None),
        "runs": figures,
    }
