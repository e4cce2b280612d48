"""The most tokens a second that the path through Kafka carries, with a model that computes nothing.

`python -m tests.load.ceiling`. The broker, the gateway, the engine and this client share the cores.
"""

import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints
from tests.support.deployment import Deployment, connect, launcher
from tests.support.processes import Service

STREAMS, TOKENS, TURNS = 256, 400, 3


async def stream(port, seed):
    """A bare socket: an HTTP client would cost more than the server does."""
    ask = {"prompt": [5], "seed": seed, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    body = json.dumps(ask | {"stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    writer.write(head.encode() + body)
    assert b'"completion_tokens":%d' % TOKENS in (await reader.read())[-500:]
    writer.close()


async def measure(label, gateway):
    port, process = int(gateway.url.rpartition(":")[2]), psutil.Process(gateway.process.pid)
    rates, per_core = [], []
    for _ in range(1 + TURNS):  # the first warms the reply pool
        began, used = time.perf_counter(), sum(process.cpu_times()[:2])
        await asyncio.gather(*(stream(port, seed) for seed in range(STREAMS)))
        rates.append(STREAMS * TOKENS / (time.perf_counter() - began))
        per_core.append(STREAMS * TOKENS / (sum(process.cpu_times()[:2]) - used))
    rate, core = (statistics.median(each[1:]) for each in (rates, per_core))
    print(f"{label:<12} {rate:8,.0f} tokens a second; {core:8,.0f} a second of the gateway's CPU")


async def main(folder):
    model, wide = checkpoints.save(folder / "model", "served"), f"--max-num-seqs={STREAMS}"
    with Service("serve", model, "--port=0", wide, launcher=launcher("fake", 0)) as server:
        await measure("embedded", server)
    with Cluster(folder, free_ports(1)) as cluster:
        for mode in "shared", "per-request":
            with Deployment(cluster.address, model, core="fake", delay=0) as fleet:
                gateway = fleet.gateway(f"--reply-topics={mode}", f"--max-reply-topics={STREAMS}")
                fleet.engine(wide)
                connect(gateway, 1)
                await measure(mode, gateway)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(asyncio.wait_for(main(Path(scratch)), 600))
