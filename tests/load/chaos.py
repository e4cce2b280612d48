"""`make chaos`: streams and jobs through random faults, compared with an undisturbed run."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from aiokafka.errors import KafkaError

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints, jobs, kafka
from tests.support.deployment import Deployment, connect
from tests.support.processes import Service
from tests.support.streams import Reader, client, outcome_of_whole, undisturbed

LIMIT_SECONDS = 1500
CONCURRENCY = 24
FAULTS = [
    "kill engine",
    "terminate engine",
    "freeze engine",
    "kill core",
    "kill gateway",
    "terminate gateway",
    "kill leader",
]


def body(index):
    made = {"prompt": f"{index} to the sea", "seed": index, "max_tokens": 200, "ignore_eos": True}
    extras = {}, {"n": 2}, {"stop": "the"}, {"frequency_penalty": 0.3, "top_p": 0.9}
    return made | extras[index % len(extras)]


class Chaos:
    def __init__(self, cluster, fleet, options):
        self.cluster, self.fleet, self.options = cluster, fleet, options
        self.random = random.Random(options.seed)
        self.gateways, self.engines = (
            [fleet.gateway() for _ in "ab"],
            [fleet.engine() for _ in "ab"],
        )
        self.urls = [connect(gateway, 2).url for gateway in self.gateways]
        self.readers, self.faults, self.job_count = [], Counter(), 0
        self.stalls = defaultdict(list)
        self.calm = False

    async def run(self):
        async with client() as http, asyncio.TaskGroup() as tasks:
            for _ in range(CONCURRENCY):
                tasks.create_task(self.stream(http))
            tasks.create_task(self.send_jobs())
            plan = (FAULTS * self.options.faults)[: self.options.faults]
            for fault in self.random.sample(plan, len(plan)):
                await asyncio.sleep(self.random.uniform(1, 3))
                await self.inflict(fault)
            self.calm = True

    async def stream(self, http):
        while not self.calm or len(self.readers) < self.options.count:
            self.readers.append(reader := Reader(body(len(self.readers)) | {"resumable": True}))
            while not reader.done:
                await (reader.resume if reader.accepted else reader.start)(
                    http, self.random.choice(self.urls)
                )
                if reader.error:
                    assert reader.error["code"] in (None, 503), reader.error
                    await asyncio.sleep(0.1)

    async def send_jobs(self):
        async with kafka.producer(self.fleet.broker, acks="all") as producer:
            while not self.calm or self.job_count < self.options.count:
                line = jobs.job(str(self.job_count), **body(self.job_count), return_token_ids=True)
                with contextlib.suppress(KafkaError):
                    await producer.send_and_wait(f"{self.fleet.prefix}.jobs", line)
                    self.job_count += 1
                await asyncio.sleep(0.02 if self.calm else 0.2)

    async def inflict(self, fault):
        action, target = fault.split()
        index, watched = self.random.randrange(2), [r for r in self.readers if not r.done]
        for reader in watched:
            reader.longest_stall = 0
        number = signal.SIGKILL if action == "kill" else signal.SIGTERM
        if target == "leader":
            await self.kill_leader()
        elif target == "core":
            self.engines[index].children()[0].kill()
        elif action == "freeze":
            os.killpg(self.engines[index].process.pid, signal.SIGSTOP)
            await asyncio.sleep(9)
            os.killpg(self.engines[index].process.pid, signal.SIGCONT)
        else:
            (self.engines if target == "engine" else self.gateways)[index].process.send_signal(
                number
            )
        # The replacement starts afterwards, so that its load does not lengthen the stall.
        while not all(reader.done for reader in watched):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self.stalls[fault].append(max(reader.longest_stall for reader in watched))
        if target == "engine" and action != "freeze":
            self.engines[index] = self.fleet.engine()
            await asyncio.to_thread(self.engines[index].says, "Serving")
        elif target == "gateway":
            self.gateways[index] = self.fleet.gateway()
        self.urls = [(await asyncio.to_thread(connect, each, 2)).url for each in self.gateways]
        self.faults[fault] += 1
        print(f"{fault}: longest stall {self.stalls[fault][-1]:.1f} s", flush=True)

    async def kill_leader(self):
        async with kafka.admin(self.fleet.broker) as admin:
            [topic] = await admin.describe_topics([f"{self.fleet.prefix}.control"])
        node = self.cluster.nodes[topic["partitions"][0]["leader"]]
        node.stop()
        await asyncio.sleep(20)
        node.launch()
        await asyncio.to_thread(node.wait_until_up)
        await asyncio.sleep(5)


async def main(folder, options):
    model = checkpoints.save(folder / "model", "served")
    with (
        Cluster(folder, free_ports(3)) as cluster,
        Deployment(cluster.address, model, core="paced", delay=0.01) as fleet,
    ):
        chaos = Chaos(cluster, fleet, options)
        await chaos.run()
        records = await kafka.read(
            cluster.address,
            f"{fleet.prefix}.results",
            lambda found: len({record.key for record in found}) >= chaos.job_count,
            300,
        )
    want, count = [], max(len(chaos.readers), chaos.job_count)
    with Service("serve", model, "--port=0") as server:
        for start in range(0, count, 100):
            want += await undisturbed(server.url, [body(i) for i in range(start, start + 100)])
    changed = [i for i, reader in enumerate(chaos.readers) if reader.outcome != want[i]]
    for record in records:
        result = json.loads(record.value)
        if result["error"] or outcome_of_whole(result["response"]["body"]) != want[int(record.key)]:
            changed.append(result)
    for fault, stalls in sorted(chaos.stalls.items()):
        print(f"{fault:<18} {len(stalls)} times, longest stall {max(stalls):.1f} s")
    print(
        f"{len(chaos.readers)} streams and {chaos.job_count} jobs ended through "
        f"{chaos.faults.total()} faults; {len(changed)} differ from an undisturbed run"
    )
    assert not changed, changed[:5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--faults", type=int, default=21)
    parser.add_argument("--count", type=int, default=1000, help="the fewest streams, and jobs")
    print(arguments := parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(asyncio.wait_for(main(Path(scratch), arguments), LIMIT_SECONDS))
