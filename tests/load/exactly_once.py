"""The second half of `make chaos`: records and jobs through faults, with --exactly-once.

A read_committed reader must see one output for each record and one result for each job. The model
computes nothing, so that most faults land in or near a transaction.
"""

import argparse
import asyncio
import contextlib
import json
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from aiokafka.errors import KafkaError

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints, jobs, kafka, pipelines
from tests.support.deployment import SHORT_SESSION, Deployment, frozen

LIMIT_SECONDS = 1500
PARTITIONS = 4
FREEZE_SECONDS = 4  # twice the session timeout
SECONDS_BEFORE_A_FAULT = 1.5
FAULTS = [
    "kill gateway",
    "freeze gateway",
    "terminate gateway",
    "kill engine",
    "add gateway",
    "kill broker",
]


def record(index):
    """One in 50 cannot be decoded, one is a tombstone, and one is filtered out."""
    value = {7: b"{", 8: None, 9: pipelines.row(index, text="")}.get(
        index % 50, pipelines.row(index)
    )
    return {"key": b"%d" % index, "value": value, "partition": index % PARTITIONS}


class Run:
    def __init__(self, folder, cluster, fleet, seed):
        self.cluster = cluster
        self.fleet = fleet
        self.random = random.Random(seed)
        self.topic = f"{fleet.prefix}-rows"
        self.file = pipelines.save(
            folder,
            "rows",
            fleet.prefix,
            input={"filter": "value.text"},
            output={"keep": ["id"], "ordered": True},
        )
        self.gateways = [self.gateway(), self.gateway()]
        self.engine = fleet.engine()

    def gateway(self):
        return self.fleet.gateway(f"--pipeline={self.file}", "--exactly-once", "--no-log-requests")

    async def run(self, faults, num_records, num_jobs):
        """Each fault strikes while a share of the records and the jobs is on its way."""
        broker = self.fleet.broker
        replicas = len(self.cluster.nodes)
        await kafka.create_topic(broker, f"{self.topic}-in", PARTITIONS, replicas)
        for step, fault in enumerate(faults):
            for service in *self.gateways, self.engine:
                await asyncio.to_thread(service.says, "Serving")
            async with kafka.producer(broker, enable_idempotence=True) as producer:
                rows = range(*share(step, len(faults), num_records))
                names = range(*share(step, len(faults), num_jobs))
                sending = asyncio.create_task(self.send(producer, rows, names))
                await asyncio.sleep(self.random.uniform(0.5, 1) * SECONDS_BEFORE_A_FAULT)
                await self.inflict(fault)
                await sending
            print(fault, flush=True)
        groups = {f"{self.fleet.prefix}.pipeline.rows": f"{self.topic}-in"}
        groups[f"{self.fleet.prefix}.jobs"] = f"{self.fleet.prefix}.jobs"
        for group, topic in groups.items():
            lag = None
            while lag != 0:
                await asyncio.sleep(0.5)
                with contextlib.suppress(KafkaError):  # A broker may still be starting.
                    lag = await kafka.lag(broker, group, topic)

    async def send(self, producer, rows, names):
        pieces = 20
        for piece in range(pieces):
            for index in rows[slice(*share(piece, pieces, len(rows)))]:
                await producer.send(f"{self.topic}-in", **record(index))
            for index in names[slice(*share(piece, pieces, len(names)))]:
                await producer.send(f"{self.fleet.prefix}.jobs", jobs.job(str(index), max_tokens=4))
            await asyncio.sleep(1.5 * SECONDS_BEFORE_A_FAULT / pieces)
        await producer.flush()

    async def inflict(self, fault):
        index = self.random.randrange(2)
        gateway = self.gateways[index]
        if fault == "freeze gateway":
            with frozen(gateway):
                await asyncio.sleep(FREEZE_SECONDS)
        elif fault in ("kill gateway", "terminate gateway"):
            gateway.process.send_signal(signal.SIGKILL if "kill" in fault else signal.SIGTERM)
            self.gateways[index] = self.gateway()
        elif fault == "add gateway":
            self.gateways[index] = self.gateway()
            await asyncio.to_thread(self.gateways[index].says, "Serving")
            await asyncio.sleep(SECONDS_BEFORE_A_FAULT)
            await asyncio.to_thread(gateway.stop)
        elif fault == "kill engine":
            self.engine.process.kill()
            self.engine = self.fleet.engine()
        else:
            node = self.random.choice(self.cluster.nodes)
            node.stop()
            node.launch()
            await asyncio.to_thread(node.wait_until_up)

    async def check(self, num_records, num_jobs):
        broker = self.fleet.broker

        async def keys_in(topic, count):
            await kafka.read(broker, topic, count)  # A commit shows a moment before its records.
            found = await kafka.read_all(broker, topic)
            return found, Counter(int(each.key) for each in found)

        broken = [index for index in range(num_records) if index % 50 == 7]
        passed = [index for index in range(num_records) if index % 50 not in (7, 9)]
        outputs, keys = await keys_in(f"{self.topic}-out", len(passed))
        assert keys == Counter(passed)
        _, keys = await keys_in(f"{self.fleet.prefix}.dead-letters", len(broken))
        assert keys == Counter(broken)
        results, keys = await keys_in(f"{self.fleet.prefix}.results", num_jobs)
        assert keys == Counter(range(num_jobs))
        assert all(json.loads(each.value)["error"] is None for each in results)
        lanes = defaultdict(list)
        for each in outputs:
            index = int(each.key)
            lanes[index % PARTITIONS, each.partition].append(index)
            assert each.value is None if index % 50 == 8 else json.loads(each.value)["id"] == index
        assert all(lane == sorted(lane) for lane in lanes.values())
        for gateway in self.gateways:
            assert gateway.process.poll() is None
            assert "Traceback" not in gateway.output, gateway.output


def share(step, steps, total):
    return total * step // steps, total * (step + 1) // steps


async def run(folder, model, *, faults, brokers, num_records, num_jobs, seed):
    # A broker that starts again must wait for its old session to end.
    properties = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 500}
    with (
        Cluster(folder, free_ports(brokers), properties) as cluster,
        Deployment(cluster.address, model, SHORT_SESSION, core="fake", delay=0.005) as fleet,
    ):
        trial = Run(folder, cluster, fleet, seed)
        await trial.run(faults, num_records, num_jobs)
        await trial.check(num_records, num_jobs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--rounds", type=int, default=3, help="how often each fault strikes")
    print(arguments := parser.parse_args())
    plan = FAULTS * arguments.rounds
    random.Random(arguments.seed).shuffle(plan)
    with tempfile.TemporaryDirectory() as scratch:
        tiny = checkpoints.save(Path(scratch, "model"), "served")
        counts = {"num_records": 10_000, "num_jobs": 3000}
        trial = run(Path(scratch), tiny, faults=plan, brokers=3, seed=arguments.seed, **counts)
        asyncio.run(asyncio.wait_for(trial, LIMIT_SECONDS))
    print(f"Through {len(plan)} faults, each of 10,000 records and 3,000 jobs has one result.")
