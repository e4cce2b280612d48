"""Writes the results as a table, and if asked as JSON and as a plot."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from tailrace.bench.settings import BenchSettings

Row = dict[str, Any]  # one workload on one server, as it appears in the JSON file
COLUMNS = {
    "tokens/s": "tokens_per_second",
    "TTFT p50": "ttft_p50_ms",
    "TTFT p95": "ttft_p95_ms",
    "ITL p50": "itl_p50_ms",
    "ITL p99": "itl_p99_ms",
    "e2e p50": "e2e_p50_ms",
    "e2e p99": "e2e_p99_ms",
}


def write(rows: list[Row], settings: BenchSettings) -> None:
    caption = f"Medians of {settings.repeats}; latencies in ms"
    table = Table("workload", "open", "server", *COLUMNS, "failed", caption=caption, box=None)
    for row in rows:
        figures = (f"{row[key]:,.1f}" if key in row else "-" for key in COLUMNS.values())
        load = f"{row['rate']}/s" if row["rate"] else str(row["concurrency"])
        table.add_row(row["name"], load, row["server"], *figures, str(row["failed"]))
    Console(markup=False, width=160).print(table)
    if settings.json:
        Path(settings.json).write_text(json.dumps({"format_version": 1, "rows": rows}, indent=1))
    if settings.plot:
        plot(rows, settings.plot)


def plot(rows: list[Row], path: str) -> None:
    from matplotlib import rc_context  # slow to import
    from matplotlib.figure import Figure

    lines: dict[str, list[Row]] = {}
    for row in rows:
        if "itl_p50_ms" in row:
            lines.setdefault(f"{row['server']} ({row['name']})", []).append(row)
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        latencies = [row["itl_p50_ms"] for row in line]
        throughputs = [row["tokens_per_second"] for row in line]
        axes.plot(latencies, throughputs, marker="o", label=label)
        for row in line:
            point = (row["itl_p50_ms"], row["tokens_per_second"])
            axes.annotate(str(row["concurrency"]), point, (4, -11), textcoords="offset points")
    axes.set(xlabel="median time between tokens, ms", ylabel="output tokens a second")
    axes.set(title="Each point is marked with its concurrency", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    if lines:
        axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
