"""The files that the check's processes share: its results, and the cases that are still to do."""

import json
import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

FORMAT_VERSION = 1
VARIABLE = "GPU_CHECK_RUN"
SUMMARY_FIGURES = "limit", "share", "goal", "tile"  # they decide what is to be tuned


class Results(NamedTuple):
    """A line of JSON for each case. The lines of earlier runs stay in the file."""

    folder: str
    run: str
    is_rehearsal: bool

    @classmethod
    def start(cls, folder, *, is_rehearsal):
        folder.mkdir(parents=True, exist_ok=True)
        results = cls(str(folder.resolve()), datetime.now(UTC).isoformat(), is_rehearsal)
        results.path.touch()
        return results

    @classmethod
    def from_environment(cls):
        return cls(*json.loads(os.environ[VARIABLE]))

    def to_environment(self):
        return {VARIABLE: json.dumps(self)}

    @property
    def path(self):
        return Path(self.folder, "results.jsonl")

    def write(self, stage, case, status, **details):
        record = {
            "version": FORMAT_VERSION,
            "run": self.run,
            "rehearsal": self.is_rehearsal,
            "stage": stage,
            "case": case,
            "status": status,
            **details,
        }
        # One unbuffered append, so that a line is whole even if the process is killed next.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(record).encode() + b"\n")
        print(describe(record), flush=True)

    def read(self):
        return [each for each in read_all(self.path) if each["run"] == self.run]


def read_all(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Tasks(NamedTuple):
    """A stage's cases. Each is taken by the first worker that asks for it."""

    folder: Path

    def announce(self, names):
        own = self.folder / f"names-{os.getpid()}"
        own.write_text(json.dumps(names))
        own.replace(self.folder / "names")

    def names(self, default=()):
        path = self.folder / "names"
        return json.loads(path.read_text()) if path.exists() else default

    def take(self, index):
        try:
            (self.folder / f"case-{index}").mkdir()
        except FileExistsError:
            return False
        (self.folder / f"worker-{os.getpid()}").touch()
        return True

    def has_taken(self, pid):
        return (self.folder / f"worker-{pid}").exists()

    def untaken(self):
        return len(self.names()) - len(list(self.folder.glob("case-*")))


def rounded(value):
    if not isinstance(value, float):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe(record):
    figures = [
        f"{name} {rounded(value)}"
        for name, value in record.get("figures", {}).items()
        if name not in SUMMARY_FIGURES
    ]
    details = record.get("error") or record.get("reason") or ", ".join(figures)
    return f"{record['status']:<7} {record['stage']}/{record['case']}: {details}".removesuffix(": ")


def summarize(records):
    lines = []
    for stage in dict.fromkeys(each["stage"] for each in records):
        counts = Counter(each["status"] for each in records if each["stage"] == stage)
        lines.append(f"{stage}: {', '.join(f'{n} {status}' for status, n in counts.items())}")
    lines += [describe(each) for each in records if each["status"] == "failed"]
    if records[0]["rehearsal"]:
        lines.append("This was a rehearsal. No GPU was used, and its times say nothing of one.")
        return "\n".join(lines)
    for record in records:
        figures = record.get("figures", {})
        if "goal" in figures and figures["share"] < figures["goal"]:
            lines.append(
                f"To tune: {figures['tile']}. {record['case']} reaches {figures['share']:.0%} of "
                f"the card's {figures['limit']}, and its goal is {figures['goal']:.0%}."
            )
    return "\n".join(lines)
