"""`make soak`: rounds of 2,000 open streams through Kafka, some abandoned and some malformed."""

import asyncio
import random
import resource
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import psutil
import uvloop

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints
from tests.support.deployment import Deployment, connect
from tests.support.processes import wait_for
from tests.support.telemetry import scrape

STREAMS = 2000
ROUNDS = 6
WARM_ROUNDS = 2
MAX_GROWTH = 1.05  # of memory and of tasks, after the warm-up
# These metrics must return to 0 after each round.
AT_REST = [
    "tailrace:open_streams",
    "tailrace:reply_topics_leased",
    "vllm:kv_cache_usage_perc",
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
]
KINDS = ["whole"] * 8 + ["leaves early", "leaves late"]


async def stream(http, kind, seed):
    body = {"prompt": f"{seed} the", "seed": seed, "max_tokens": 60, "ignore_eos": True}
    body |= {"stream": True, "top_p": 7 if kind == "bad" else 0.9}
    async with http.post("/v1/completions", json=body) as response:
        assert response.status == (400 if kind == "bad" else 200), await response.text()
        if kind == "whole":
            text = await response.text()
            assert text.endswith("[DONE]\n\n")
            assert text.count('"finish_reason":"length"') == 1
        elif kind == "leaves late":
            await response.content.readline()
    return kind


async def main(folder):
    model = checkpoints.save(folder / "model", "served")
    pick = random.Random(0)
    with Cluster(folder, free_ports(1)) as cluster, Deployment(cluster.address, model) as fleet:
        gateway = fleet.gateway("--max-reply-topics=64")
        engine = fleet.engine("--port=0", "--kv-cache-memory-bytes=16MiB")
        api = connect(gateway, 1)
        url = api.url
        rounds = []
        pages = f"{url}/metrics", engine.says(r"Metrics +(\S+)")[1]
        processes = [psutil.Process(s.process.pid) for s in (gateway, engine)] + engine.children()

        def totals():
            return sum(map(scrape, pages), Counter())

        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
            for number in range(ROUNDS):
                kinds = pick.choices(KINDS, k=STREAMS * 3 // 2) + ["bad"] * 200
                pick.shuffle(kinds)
                api.engines()  # opens the connection for scraping, before the streams crowd it out
                work = asyncio.gather(
                    *(stream(http, k, number * 10**4 + i) for i, k in enumerate(kinds))
                )
                most = 0
                while not work.done():
                    metrics = await asyncio.to_thread(scrape, pages[0], api.http)
                    most = max(most, metrics["tailrace:open_streams"])
                    await asyncio.sleep(0.3)
                ended = Counter(await work)
                assert most >= STREAMS, most
                await asyncio.to_thread(wait_for, lambda: not any(map(totals().get, AT_REST)), 30)
                memory = sum(each.memory_info().rss for each in processes) >> 20
                tasks = totals()["tailrace:tasks"]
                rounds.append((memory, tasks))
                print(
                    f"{dict(ended)}; {most:.0f} open at once; then {memory} MiB, {tasks:.0f} tasks"
                )
        assert "Traceback" not in gateway.output + engine.output
    for first, last in zip(rounds[WARM_ROUNDS], rounds[-1], strict=True):
        assert last <= first * MAX_GROWTH, rounds


if __name__ == "__main__":
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(asyncio.wait_for(main(Path(scratch)), 900))
