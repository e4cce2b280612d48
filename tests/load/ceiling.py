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

STREAMS = 256
TOKENS = 400
ROUNDS = 3


async def stream(port, seed):
    """Read one stream from a bare socket, since an HTTP client would cost more than the server."""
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
    port = int(gateway.url.rpartition(":")[2])
    process = psutil.Process(gateway.process.pid)
    rates = []
    per_core = []
    for _ in range(1 + ROUNDS):  # the first warms the reply pool
        began = time.perf_counter()
        used = sum(process.cpu_times()[:2])
        await asyncio.gather(*(stream(port, seed) for seed in range(STREAMS)))
        rates.append(STREAMS * TOKENS / (time.perf_counter() - began))
        per_core.append(STREAMS * TOKENS / (sum(process.cpu_times()[:2]) - used))
    rate = statistics.median(rates[1:])
    core = statistics.median(per_core[1:])
    print(f"{label:<12} {rate:8,.0f} tokens a second; {core:8,.0f} a second of the gateway's CPU")


async def main(folder):
    model = checkpoints.save(folder / "model", "served")
    room_for_all = f"--max-num-seqs={STREAMS}"
    with Service("serve", model, "--port=0", room_for_all, launcher=launcher("fake", 0)) as server:
        await measure("embedded", server)
    with Cluster(folder, free_ports(1)) as cluster:
        for mode in "shared", "per-request":
            with Deployment(cluster.address, model, core="fake", delay=0) as fleet:
                gateway = fleet.gateway(f"--reply-topics={mode}", f"--max-reply-topics={STREAMS}")
                fleet.engine(room_for_all)
                connect(gateway, 1)
                await measure(mode, gateway)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(asyncio.wait_for(main(Path(scratch)), 600))
