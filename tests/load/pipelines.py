"""The rate and the memory of pipelines: `python -m tests.load.pipelines [modes|batch|memory]`.

With a model that computes nothing, a rate is counted from the first tenth of the outputs. With a
real one, whose outputs come in waves, it is counted from the moment that the model is served.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from aiokafka import AIOKafkaConsumer

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints, jobs, kafka, pipelines
from tests.support.deployment import Deployment
from tests.support.processes import Service

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PARTITIONS = 8
ROUNDS = 3
LIMIT_SECONDS = 3000


def keyed_rows(count, **more):
    return [{"key": b"%d" % index, "value": pipelines.row(index, **more)} for index in range(count)]


async def rate_of(broker, topic, count):
    """Outputs a second, as a read_committed reader gets them."""
    seen = 0
    first = None
    options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
    async with AIOKafkaConsumer(topic, bootstrap_servers=broker, **options) as consumer:
        while seen < count:
            await asyncio.sleep(0.05)
            seen += sum(map(len, (await consumer.getmany()).values()))
            if not first and seen >= count // 10:
                first = time.perf_counter(), seen
    return (count - first[1]) / (time.perf_counter() - first[0])


async def fake_run(folder, broker, model, source, count, *flags):
    """The rate, and the gateway's largest resident memory in MiB."""
    with Deployment(broker, model, core="fake", delay=0) as fleet:
        prefix = fleet.prefix
        if source == "jobs":
            topics = f"{prefix}.jobs", f"{prefix}.results"
            records = [jobs.job(str(index), max_tokens=4) for index in range(count)]
        else:
            topics = f"{prefix}-rows-in", f"{prefix}-rows-out"
            records = keyed_rows(count, padding="x" * 1000)
            flags += (f"--pipeline={pipelines.save(folder, 'rows', prefix)}",)
        for topic in topics:
            await kafka.create_topic(broker, topic, PARTITIONS)
        await kafka.send(broker, topics[0], *records)
        await asyncio.to_thread(fleet.engine("--max-num-seqs=256").says, "Serving")
        gateway = psutil.Process(fleet.gateway("--no-log-requests", *flags).process.pid)
        reading = asyncio.create_task(rate_of(broker, topics[1], count))
        peak = 0
        while not reading.done():
            peak = max(peak, gateway.memory_info().rss)
            await asyncio.wait([reading], timeout=0.2)
        return reading.result(), peak / 2**20


def compare(label, first, second):
    ratio = statistics.median(b / a for a, b in zip(first, second, strict=True))
    shown = [", ".join(f"{rate:,.1f}" for rate in rates) for rates in (first, second)]
    print(f"{label}: {shown[0]} against {shown[1]} a second; median ratio {ratio:.2f}", flush=True)


async def modes(folder, broker):
    model = checkpoints.save(folder / "model", "served")
    await fake_run(folder, broker, model, "pipeline", 10_000, "--exactly-once")  # warms the broker
    for source in "pipeline", "jobs":
        plain = []
        exact = []
        for _ in range(ROUNDS):
            plain.append((await fake_run(folder, broker, model, source, 20_000))[0])
            exact.append(
                (await fake_run(folder, broker, model, source, 20_000, "--exactly-once"))[0]
            )
        compare(f"{source}, at least once and exactly once", plain, exact)


async def memory(folder, broker):
    model = checkpoints.save(folder / "model", "served")
    for count in 20_000, 200_000:
        _, peak = await fake_run(folder, broker, model, "pipeline", count, "--exactly-once")
        print(f"a backlog of {count:,} records: the gateway peaks at {peak:.0f} MiB", flush=True)


def real_body(text):
    messages = [{"role": "user", "content": f"Write one line about this: {text}"}]
    return {"messages": messages, "max_tokens": 32, "ignore_eos": True, "temperature": 0}


async def batch(folder, broker):
    count = 1000
    lines = folder / "batch.jsonl"
    with lines.open("w") as file:
        for index in range(count):
            body = real_body(json.loads(pipelines.row(index))["text"])
            line = {"custom_id": str(index), "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    rates = [], []
    for round_index in range(ROUNDS):
        rates[0].append(await batch_rate(lines, folder / f"results-{round_index}.jsonl", count))
        rates[1].append(await pipeline_rate(folder, broker, f"real{round_index}", count))
    compare("run-batch and a pipeline with --exactly-once", *rates)


async def batch_rate(lines, results, count):
    with Service("run-batch", REAL_MODEL, "-i", lines, "-o", results) as run:
        await asyncio.to_thread(run.says, "KV cache")
        began = time.perf_counter()
        while not results.exists() or results.read_bytes().count(b"\n") < count:  # noqa: ASYNC110
            await asyncio.sleep(0.2)
        return count / (time.perf_counter() - began)


async def pipeline_rate(folder, broker, prefix, count):
    request = {"type": "chat", "body": real_body("{{ value.text }}")}
    path = pipelines.save(folder, "rows", prefix, request=request)
    for end in "in", "out":
        await kafka.create_topic(broker, f"{prefix}-rows-{end}", PARTITIONS)
    await kafka.send(broker, f"{prefix}-rows-in", *keyed_rows(count))
    flags = f"--kafka={broker}", f"--topic-prefix={prefix}", f"--pipeline={path}", "--exactly-once"
    with Service("serve", REAL_MODEL, "--port=0", "--max-reply-topics=8", *flags) as server:
        await asyncio.to_thread(server.says, "Serving")
        began = time.perf_counter()
        await rate_of(broker, f"{prefix}-rows-out", count)
        return count / (time.perf_counter() - began)


async def main(folder, parts):
    with Cluster(folder, free_ports(1)) as cluster:
        for part in modes, batch, memory:
            if part.__name__ in parts or not parts:
                await part(folder, cluster.address)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(asyncio.wait_for(main(Path(scratch), sys.argv[1:]), LIMIT_SECONDS))
