"""Measures every workload on every server.

The servers alternate from run to run, so that a drift in the machine's speed affects them alike.
"""

import asyncio
import contextlib
import os
import statistics
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.bench import output
from tailrace.bench.load import Run, measure
from tailrace.bench.settings import BenchSettings
from tailrace.bench.workloads import Workload, chosen_workloads
from tailrace.client import Client, ServerError
from tailrace_shared.errors import StartupError

WARM_UP = Workload("warm-up", requests=4, concurrency=4, prompt_tokens=32, output_tokens=8)


class Server(NamedTuple):
    label: str
    client: Client
    model: str


def run(urls: list[str], settings: BenchSettings) -> None:
    """Each of `urls` is URL or LABEL=URL. Failed requests are reported after the results."""
    workloads = chosen_workloads(settings)
    check_output_files(settings)
    try:
        rows = asyncio.run(measure_all(urls, workloads, settings))
    except ServerError as error:
        raise StartupError(str(error)) from error
    output.write(rows, settings)
    failed = sum(row["failed"] for row in rows)
    if failed:
        first = next(row["first_error"] for row in rows if row["failed"])
        raise StartupError(f"{failed} requests failed and were not timed; the first: {first!r}")


def check_output_files(settings: BenchSettings) -> None:
    """A bad path must not be found only after a long run."""
    if settings.plot and Path(settings.plot).suffix not in (".svg", ".png"):
        raise StartupError("--plot must name a .svg or .png file")
    for path in (settings.json, settings.plot):
        if path and (Path(path).is_dir() or not os.access(Path(path).parent, os.W_OK)):
            raise StartupError(f"cannot write {path}: name a file in a folder that exists")


async def measure_all(
    urls: list[str], workloads: list[Workload], settings: BenchSettings
) -> list[output.Row]:
    seed = os.urandom(4).hex() if settings.seed is None else str(settings.seed)
    rows = []
    async with contextlib.AsyncExitStack() as exits:
        servers = []
        for labelled_url in urls:
            label, _, url = labelled_url.partition("=")
            client = Client(url or label, settings.api_key)
            exits.push_async_callback(client.aclose)
            model = settings.model or await client.first_model()
            await measure(client, model, WARM_UP, settings, seed)
            servers.append(Server(label, client, model))
        for workload in workloads:
            rows += await measure_workload(workload, servers, settings, seed)
    return rows


async def measure_workload(
    workload: Workload, servers: list[Server], settings: BenchSettings, seed: str
) -> list[output.Row]:
    """One row for each server. In a repeat, all get the same prompts, which none has seen."""
    runs: dict[Server, list[Run]] = {server: [] for server in servers}
    for repeat in range(settings.repeats):
        run_seed = f"{seed}{workload}{repeat}"
        for server in servers:
            print(f"{workload.name}, run {repeat + 1}: {server.label}", file=sys.stderr)
            measured = await measure(server.client, server.model, workload, settings, run_seed)
            runs[server].append(measured)
    return [
        {"server": server.label, **asdict(workload), "rate": settings.rate, **summary(runs[server])}
        for server in servers
    ]


def summary(runs: list[Run]) -> dict[str, Any]:
    """The median of each figure, over the runs that have it."""
    figures_by_run = [each.figures() for each in runs]
    values_by_name = defaultdict(list)
    for figures in figures_by_run:
        for name, value in figures.items():
            values_by_name[name].append(value)
    medians = {name: statistics.median(values) for name, values in values_by_name.items()}
    errors = [error for each in runs for error in each.errors]
    return {
        **medians,
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "runs": figures_by_run,
    }
