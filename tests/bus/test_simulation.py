"""The real work queue, relay and fold, around a broker and engines that fail on a seeded schedule.

Each owner of a request makes different tokens, so two answers spliced together would show.
"""

import asyncio
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from tailrace_shared.bus.kafka.ledger import MAX_OPEN, Commit
from tailrace_shared.bus.kafka.names import Names
from tailrace_shared.bus.kafka.relay import Relay
from tailrace_shared.bus.kafka.work_queue import WorkQueue
from tailrace_shared.events import Fold, HistoryFold, cancelled_event
from tailrace_shared.v1 import events_pb2 as pb

PARTITIONS, REPLIES, LENGTH = range(3), "p.replies.g.0", 6


def record(topic, partition, offset, value):
    return SimpleNamespace(
        topic=topic, partition=partition, offset=offset, value=value, timestamp=offset
    )


def token(before, salt):
    """Names the tokens that it follows, and who made it."""
    return hash(tuple(before)) % 10**6 * 100 + salt


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.requests = {partition: [] for partition in PARTITIONS}
        self.replies, self.commits, self.cancelled = [], {}, set()
        self.generation, self.engines, self.owners = 0, [], {}
        self.happened = Counter()

    def submit(self):
        partition = self.random.choice(PARTITIONS)
        reply = pb.Position(topic=REPLIES, offset=len(self.replies))
        request = pb.Request(version=1, id=self.random.randbytes(16), reply=reply)
        log = self.requests[partition]
        log.append(record("requests", partition, len(log), request.SerializeToString()))
        return request.id

    def store(self, value):
        self.replies.append(record(REPLIES, 0, len(self.replies), value))
        return len(self.replies) - 1

    def rebalance(self):
        """Frozen engines are expelled without knowing it. Most partitions stay where they are."""
        self.generation += 1
        members = [engine for engine in self.engines if not engine.frozen]
        for partition in PARTITIONS if members else ():
            if self.owners.get(partition) not in members or self.random.random() < 0.3:
                self.owners[partition] = self.random.choice(members)
        for engine in members:
            own = [partition for partition in PARTITIONS if self.owners[partition] is engine]
            self.happened["kept"] += any(
                engine.queue.lanes[p].items for p in engine.queue.lanes.keys() & own
            )
            engine.join(own)


class Engine:
    """The group member, the log and the worker of one engine."""

    def __init__(self, world):
        self.world, self.frozen, self.calls = world, False, []
        self.positions, self.paused, self.running = {}, {}, {}
        self.task = asyncio.create_task(self.live())

    async def live(self):
        async with asyncio.TaskGroup() as self.tasks:
            self.relay = Relay(self, self, Names("p"), self.world.cancelled, self.tasks)
            self.queue = WorkQueue(self.relay, capacity=4)
            await asyncio.Future()

    def join(self, partitions):
        self.positions = {}
        self.queue.assign(self, self.world.generation, partitions, self.tasks)

    async def network(self):
        self.calls.append(arrived := asyncio.Future())
        await arrived

    def act(self):
        choose, kind = self.world.random.choice, self.world.random.random()
        if kind < 0.6 and self.calls:
            self.calls.remove(call := choose(self.calls))
            call.done() or call.set_result(None)
        elif kind < 0.75 and (open_ones := [p for p in self.positions if not self.paused[p]]):
            partition = choose(open_ones)
            at = self.positions[partition]
            records = self.world.requests[partition][at : at + choose([1, 3])]
            self.positions[partition] += len(records)
            self.queue.feed(partition, records)
        elif self.running:
            self.step(choose(list(self.running)))

    def step(self, request_id):
        history, salt = self.running[request_id]
        event = pb.Event(request_id=request_id, start=len(history.tokens))
        event.tokens.ids.append(token(history.tokens, salt))
        history.extend(event.tokens.ids)
        if request_id in self.world.cancelled:
            event = cancelled_event(request_id)
        elif len(history.tokens) == LENGTH:
            event.finish = pb.FINISH_REASON_LENGTH
        if event.finish:
            del self.running[request_id]
        self.relay.emit([event])

    def start(self, request, history):
        assert len(history.tokens) < LENGTH
        self.world.happened["continued"] += bool(history.tokens)
        self.running[request.id] = history, self.world.random.randrange(100)

    def drop(self, request_id):
        return self.running.pop(request_id, [None])[0]

    async def append(self, topic, partition, value):
        while True:
            await self.network()
            offset = self.world.store(value)
            await self.network()
            if self.world.random.random() < 0.85:  # else the acknowledgement was lost
                return offset

    async def read(self, spans, accept):
        await self.network()
        [span] = spans.values()
        for each in self.world.replies[span.start : span.stop]:
            accept(each)
        return self.world.random.random() < 0.9

    async def committed(self, partitions):
        await self.network()
        found = {p: self.world.commits.get(p, Commit(0, "")) for p in partitions}
        await self.network()
        return found

    async def commit(self, generation, commits):
        await self.network()
        if generation != self.world.generation:
            self.world.happened["zombie"] += 1
            await asyncio.Future()
        self.world.commits.update(commits)
        await self.network()

    def seek(self, partition, offset):
        self.positions[partition] = offset

    def pause(self, partition, paused):
        self.paused[partition] = paused


async def disturb(world, ids):
    engine, kind = world.random.choice(world.engines), world.random.random()
    if kind < 0.04:
        ids.append(world.submit())
    elif kind < 0.043:
        world.cancelled.add(world.random.choice(ids))
    elif kind < 0.05:
        world.engines.remove(engine)
        engine.task.cancel()
        world.engines.append(Engine(world))
        await asyncio.sleep(0)
    elif kind < 0.06:
        engine.frozen = not engine.frozen
    elif kind < 0.075:
        world.rebalance()


def is_settled(world):
    done = {p: Commit.of(len(log), []) for p, log in world.requests.items() if log}
    return all(world.commits.get(partition) == commit for partition, commit in done.items())


async def simulate(seed):
    world = World(seed)
    world.engines = [Engine(world) for _ in range(3)]
    await asyncio.sleep(0)
    ids = [world.submit()]
    world.rebalance()
    for turn in range(30_000):
        if turn < 600:
            await disturb(world, ids)
        elif turn == 600:
            for engine in world.engines:
                engine.frozen = False
            world.rebalance()
        elif is_settled(world):
            break
        if not (engine := world.random.choice(world.engines)).frozen:
            engine.act()
        await asyncio.sleep(0)
        assert not engine.task.done(), engine.task.exception()
    for engine in world.engines:
        engine.task.cancel()
    assert is_settled(world)
    return world, ids


def check(world, ids):
    folds, tokens, finals = defaultdict(Fold), defaultdict(list), {}
    histories = defaultdict(HistoryFold)
    for each in world.replies:
        for event in pb.EventBatch.FromString(each.value).events:
            histories[event.request_id].accept(event)
            if folds[event.request_id].accept(event):
                tokens[event.request_id] += event.tokens.ids
                finals[event.request_id] = event.finish
    for request_id in ids:
        got = tokens[request_id]
        assert got == histories[request_id].history.tokens
        assert got == [token(got[:i], each % 100) for i, each in enumerate(got)]
        if request_id not in world.cancelled or finals[request_id] != pb.FINISH_REASON_CANCELLED:
            assert (len(got), finals[request_id]) == (LENGTH, pb.FINISH_REASON_LENGTH)


@pytest.mark.parametrize("first", [0, 100, 200])
async def test_no_schedule_loses_repeats_or_splices_a_token(first):
    happened = Counter()
    for seed in range(first, first + 100):
        world, ids = await simulate(seed)
        check(world, ids)
        happened += world.happened
    assert min(happened[each] for each in ("zombie", "kept", "continued")) > 20


def test_a_full_ledger_fits_a_commit_and_reads_back():
    offsets = [i * 2**50 for i in reversed(range(MAX_OPEN))]
    commit = Commit.of(2**62, offsets)
    assert (commit.open_offsets(), len(commit.metadata) <= 4096) == (offsets, True)
