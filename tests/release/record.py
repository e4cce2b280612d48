"""`make record-release`: runs a release, and keeps its surface and samples of what it stores."""

import argparse
import asyncio
import dataclasses
import json
import shutil
import tempfile
from pathlib import Path

from tests.release import builds, samples, surface
from tests.release.models import save_embedder, save_models
from tests.release.scenario import COMMON, MESSAGES, Scenario
from tests.support import kafka
from tests.support.jobs import job

# Runs the command under a made-up host name, because each engine's id holds that name.
NAMELESS = (
    "import runpy, socket; socket.gethostname = lambda: 'host'; "
    "runpy.run_module('tailrace', run_name='__main__')"
)
BATCH_LINES = [
    job("scores", **COMMON, logprobs=1),
    b"not a job",
    job("unseeded 1", max_tokens=6),
    job("chat", "/v1/chat/completions", **COMMON, messages=MESSAGES),
    job("invalid", top_p=7),
    job("unseeded 2", max_tokens=6),
]
WIDTH = 100


def format_json(value, indent=""):
    """One line for whatever is short, so that the files are small and their diffs readable."""
    line = json.dumps(value)
    if not isinstance(value, dict | list) or len(indent + line) <= WIDTH:
        return line
    inner = indent + " "
    if isinstance(value, dict):
        rows = [f"{json.dumps(key)}: {format_json(each, inner)}" for key, each in value.items()]
        return "{\n" + ",\n".join(inner + row for row in rows) + f"\n{indent}}}"
    if all(isinstance(each, int) or str(each)[:1].isdigit() for each in value):
        return line
    return "[\n" + ",\n".join(inner + json.dumps(each) for each in value) + f"\n{indent}]"


def without_repeats(records):
    """Drop the control topic's repeated heartbeats. Nothing refers to that topic's offsets."""
    kept = []
    for record in records:
        if samples.kind_of(record["topic"]) != "control" or record not in kept:
            kept.append(record)
    return kept


async def record_kafka(build, broker, folder, embedder):
    nameless = dataclasses.replace(build, launcher=("-c", NAMELESS))
    with builds.Fleet(broker, folder) as fleet:
        async with builds.client() as http:
            dumped, streams, results = await Scenario(nameless, fleet, embedder, http).run()
    dumped["records"] = without_repeats(dumped["records"])
    return {
        "kafka.json": samples.renamed(dumped, fleet.prefix, samples.PREFIX),
        "streams.json": streams,
        "open-jobs.json": results,
    }


def record(release, scratch):
    build = builds.Build.of_release(release)
    folder = save_models(scratch / release, width=16, layers=1)
    embedder = save_embedder(scratch / "embedder")
    with kafka.broker(scratch / "kafka") as broker:
        files = {"surface.json": surface.describe(build, broker, folder)}
        files |= asyncio.run(record_kafka(build, broker, folder, embedder))
    for name, content in files.items():
        (folder / name).write_text(format_json(content) + "\n")
    lines = folder / "batch-input.jsonl"
    lines.write_bytes(b"\n".join(BATCH_LINES) + b"\n")
    builds.finish(build.run_batch(folder, lines, folder / "batch-output.jsonl"))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    release = parser.parse_args().release
    target = builds.RECORDED / release
    with tempfile.TemporaryDirectory() as scratch:
        made = record(release, Path(scratch))
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(made, target)
    print(f"recorded {release} in {target.relative_to(builds.ROOT)}")
