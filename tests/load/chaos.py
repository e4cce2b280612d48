"""`make chaos`: streams and jobs through random faults, compared with an undisturbed run.

Processes are killed and frozen. Topics are deleted, truncated and grown. Engines with other weights
or a shorter context join and leave.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

from aiokafka.errors import KafkaError

from ops.kafka.cluster import Cluster, free_ports
from tests.support import checkpoints, jobs, kafka
from tests.support.deployment import Deployment, connect, frozen, status_of
from tests.support.processes import Service, wait_for
from tests.support.streams import Reader, client, outcome_of_whole, undisturbed, until
from tests.support.tuning import fine_tune

LIMIT_SECONDS = 3600
CONCURRENCY = 24
BUSY_REQUESTS = 4  # an engine has at least so many when a fault hits it
WATCH_SECONDS = 1.5  # streams that begin so soon after a fault count in its stall
LONG_TOKENS = 200
SHORT_TOKENS = 3
DISTINCT_BODIES = 1000  # of each length, which bounds the undisturbed run
FAULTS = [
    "kill engine",
    "terminate engine",
    "freeze engine",
    "kill core",
    "kill gateway",
    "terminate gateway",
    "kill leader",
    "delete requests",
    "delete replies",
    "delete control",
    "delete jobs",
    "truncate requests",
    "grow jobs",
    "join shorter",
    "join tuned",
]


def body(index, length=LONG_TOKENS):
    index %= DISTINCT_BODIES
    made = {
        "prompt": f"{index} to the sea",
        "seed": index,
        "max_tokens": length,
        "ignore_eos": True,
    }
    extras = {}, {"n": 2}, {"stop": "the"}, {"frequency_penalty": 0.3, "top_p": 0.9}
    return made | extras[index % len(extras)]


class Chaos:
    def __init__(self, cluster, fleet, tuned, options):
        self.tuned = tuned
        self.cluster = cluster
        self.fleet = fleet
        self.options = options
        self.random = random.Random(options.seed)
        self.gateways = [fleet.gateway() for _ in range(2)]
        self.engines = [fleet.engine() for _ in range(2)]
        self.urls = [connect(gateway, 2).url for gateway in self.gateways]
        self.open_readers = set()
        self.watched = []
        self.watch_until = -math.inf
        self.num_streams = 0
        self.outcomes = []  # each with its seed and its length
        self.faults = Counter()
        self.job_count = 0
        self.stalls = defaultdict(list)
        self.faults_are_over = False
        self.unresumable = 0
        self.deleted_at = -math.inf
        self.jobs_lock = asyncio.Lock()
        self.job_partitions = 8
        self.may_begin = asyncio.Event()
        self.may_begin.set()

    async def run(self):
        async with asyncio.TaskGroup() as tasks:
            for length in [LONG_TOKENS] * CONCURRENCY + [SHORT_TOKENS] * self.options.short:
                tasks.create_task(self.keep_streaming(length))
            tasks.create_task(self.send_jobs())
            plan = ((self.options.only or FAULTS) * self.options.faults)[: self.options.faults]
            for fault in self.random.sample(plan, len(plan)):
                await asyncio.sleep(self.random.uniform(1, 3))
                await self.inflict(fault)
            self.faults_are_over = True

    async def keep_streaming(self, length):
        # A client's work for each call grows with the connections in its pool.
        async with client() as http:
            while not self.faults_are_over or self.num_streams < self.options.count:
                await self.may_begin.wait()
                reader = Reader(body(self.num_streams, length) | {"resumable": True})
                self.num_streams += 1
                self.open_readers.add(reader)
                await self.stream(http, reader)
                self.open_readers.remove(reader)
                self.outcomes.append((reader.body["seed"], length, reader.outcome))

    async def stream(self, http, reader):
        began = time.monotonic()
        reader.last_arrival = began  # the wait for its first token is a stall too
        if began < self.watch_until:
            self.watched.append(reader)
        while not reader.done:
            read = reader.resume if reader.accepted else reader.start
            await read(http, self.random.choice(self.urls))
            if reader.error and reader.error["code"] in (410, 499):
                # Its records were deleted, and then it lost the gateway that carried it on.
                assert began < self.deleted_at + 10, reader.error
                self.unresumable += 1
                reader.__init__(reader.body)
            elif reader.error:
                assert reader.error["code"] in (None, 503), reader.error
                await asyncio.sleep(0.1)

    async def send_jobs(self):
        async with kafka.producer(self.fleet.broker, acks="all") as producer:
            while not self.faults_are_over or self.job_count < self.options.jobs:
                line = jobs.job(str(self.job_count), **body(self.job_count), return_token_ids=True)
                async with self.jobs_lock:
                    with contextlib.suppress(KafkaError):
                        await producer.send_and_wait(f"{self.fleet.prefix}.jobs", line)
                        self.job_count += 1
                await asyncio.sleep(0.02 if self.faults_are_over else 0.2)

    async def inflict(self, fault):
        action, target = fault.split()
        index = self.random.randrange(2)
        if target in ("engine", "core"):
            await asyncio.to_thread(self.wait_until_busy, self.engines[index])
        watched = self.watch_streams()
        number = signal.SIGKILL if action == "kill" else signal.SIGTERM
        if target == "leader":
            await self.kill_leader()
        elif action in ("delete", "truncate", "grow"):
            await self.disturb_topics(action, target)
        elif action == "join":
            await self.join_and_leave(target)
        elif target == "core":
            self.engines[index].children()[0].kill()
        elif action == "freeze":
            with frozen(self.engines[index]):
                await asyncio.sleep(9)
        else:
            services = self.engines if target == "engine" else self.gateways
            services[index].process.send_signal(number)
        # The replacement starts afterwards, so that its load does not lengthen the stall.
        await asyncio.sleep(WATCH_SECONDS)
        while not all(reader.done for reader in watched):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self.stalls[fault].append(max(reader.longest_stall for reader in watched))
        await self.restore(action, target, index)
        self.faults[fault] += 1
        stall = self.stalls[fault][-1]
        print(f"{fault}: longest stall {stall:.1f} s, after {self.num_streams} streams", flush=True)

    async def restore(self, action, target, index):
        if target == "engine" and action != "freeze":
            self.engines[index] = self.fleet.engine()
            await asyncio.to_thread(self.engines[index].says, "Serving")
        elif target == "core":
            await asyncio.to_thread(self.wait_for_cores)
        elif target == "gateway":
            self.gateways[index] = self.fleet.gateway()
        self.urls = [(await asyncio.to_thread(connect, each, 2)).url for each in self.gateways]

    def watch_streams(self):
        """Return the open streams, in a list that those of the next moments will join."""
        self.watched = list(self.open_readers)
        self.watch_until = time.monotonic() + WATCH_SECONDS
        for reader in self.watched:
            reader.longest_stall = 0
        return self.watched

    def wait_until_busy(self, engine):
        api = connect(self.gateways[0], 2)
        wait_for(lambda: (status_of(api, engine) or {}).get("running", 0) >= BUSY_REQUESTS)

    def wait_for_cores(self):
        api = connect(self.gateways[0], 2)
        wait_for(lambda: not any(engine["stalled"] for engine in api.engines()), 180)

    async def disturb_topics(self, action, kind):
        broker = self.fleet.broker
        topics = await kafka.topics(broker, f"{self.fleet.prefix}.{kind}")
        self.deleted_at = time.monotonic()
        if action == "grow":
            self.job_partitions += 2
            await kafka.grow_topic(broker, topics[0], self.job_partitions)
        elif action == "truncate":
            await kafka.truncate_topic(broker, topics[0])
        elif kind == "jobs":
            # A job that is deleted unread is lost for good, so wait for every result first.
            async with self.jobs_lock:
                await self.results()
                await kafka.delete_topics(broker, *topics)
                await kafka.create_topic(broker, topics[0], 8, replicas=3)
                self.job_partitions = 8
        else:
            await kafka.delete_topics(broker, *topics)
        await asyncio.sleep(5)

    async def join_and_leave(self, kind):
        """The engine takes over running streams that it cannot serve, and must hand them back."""
        if kind == "tuned":
            engine = self.fleet.engine(f"--served-model-name={self.fleet.model}", model=self.tuned)
        else:
            engine = self.fleet.engine("--max-model-len=100")
        await asyncio.to_thread(engine.says, "Serving")
        await asyncio.sleep(8)
        # Streams that began with its weights cannot go on once it has left, so they end first.
        self.may_begin.clear()
        await until(lambda: not self.open_readers, 120)
        await asyncio.to_thread(engine.stop)
        self.may_begin.set()

    async def results(self):
        def has_all(found):
            return len({record.key for record in found}) >= self.job_count

        return await kafka.read(self.fleet.broker, f"{self.fleet.prefix}.results", has_all, 300)

    async def kill_leader(self):
        async with kafka.admin(self.fleet.broker) as admin:
            [topic] = await admin.describe_topics([f"{self.fleet.prefix}.control"])
        node = self.cluster.nodes[topic["partitions"][0]["leader"]]
        node.stop()
        await asyncio.sleep(20)
        node.launch()
        await asyncio.to_thread(node.wait_until_up)
        await asyncio.sleep(5)


async def answers(model):
    """Return each body's outcome, by its seed and its length."""
    found = {}
    with Service("serve", model, "--port=0") as server:
        for start in range(0, DISTINCT_BODIES, 50):
            keys = list(product(range(start, start + 50), [LONG_TOKENS, SHORT_TOKENS]))
            outcomes = await undisturbed(server.url, [body(*key) for key in keys])
            found.update(zip(keys, outcomes, strict=True))
    return found


async def main(folder, options):
    model = checkpoints.save(folder / "model", "served")
    tuned = fine_tune(model, folder / "tuned")
    with (
        Cluster(folder, free_ports(3)) as cluster,
        Deployment(cluster.address, model, core="paced", delay=0.01) as fleet,
    ):
        chaos = Chaos(cluster, fleet, tuned, options)
        await chaos.run()
        records = await chaos.results()
    # An answer may come from either set of weights, but all of it from one.
    runs = [await answers(model), await answers(tuned)]
    changed = [
        (seed, length)
        for seed, length, outcome in chaos.outcomes
        if outcome not in [run[seed, length] for run in runs]
    ]
    assert len(chaos.outcomes) == chaos.num_streams
    for record in records:
        result = json.loads(record.value)
        own = [run[int(record.key) % DISTINCT_BODIES, LONG_TOKENS] for run in runs]
        if result["error"] or outcome_of_whole(result["response"]["body"]) not in own:
            changed.append(result)
    for fault, stalls in sorted(chaos.stalls.items()):
        print(f"{fault:<18} {len(stalls)} times, longest stall {max(stalls):.1f} s")
    print(
        f"{len(chaos.outcomes)} streams and {chaos.job_count} jobs ended through "
        f"{chaos.faults.total()} faults; {len(changed)} differ from an undisturbed run, and "
        f"{chaos.unresumable} streams could not be resumed after their records were deleted"
    )
    assert not changed, changed[:5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    parser.add_argument("--faults", type=int, default=2 * len(FAULTS))
    parser.add_argument("--count", type=int, default=1000, help="the fewest streams")
    parser.add_argument("--jobs", type=int, default=1000, help="the fewest jobs")
    parser.add_argument("--short", type=int, default=0, help="more clients, of very short streams")
    parser.add_argument("--only", nargs="+", choices=FAULTS, help="the faults to choose from")
    print(arguments := parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(asyncio.wait_for(main(Path(scratch), arguments), LIMIT_SECONDS))
