"""The real work queue, failover and fold, with a broker and engines that fail on seeded schedules.

Each owner of a request makes different tokens, so two answers spliced together would show. Engines
differ in their weights, adapters and contexts, and topics are deleted, truncated and grown.
"""

import asyncio
import random
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest

from tailrace_gateway.frontend.continuation import continuation
from tailrace_shared.bus.kafka.engine.bus import tenant_of
from tailrace_shared.bus.kafka.engine.failover import FailoverHandler
from tailrace_shared.bus.kafka.gateway.rescue import Whereabouts
from tailrace_shared.bus.kafka.names import TopicNames
from tailrace_shared.bus.kafka.queue.offsets import Commit
from tailrace_shared.bus.kafka.queue.work_queue import TenantSharing, WorkQueue
from tailrace_shared.events import Fold, cancelled_event
from tailrace_shared.fleet import FEATURES, shortfall
from tailrace_shared.v1 import events_pb2 as pb

REPLIES = "p.replies.g.0"
LENGTH = 6  # of every answer
FAULTY_STEPS = 900  # after these, the faults stop and the world has to settle
# Each of these must come up often, or the schedules would prove little.
SITUATIONS = [
    "zombie",
    "kept",
    "continued",
    "handed over",
    "out of order",
    "orphan",
    "truncated",
    "sent again",
    "rescued",
    "moved",
    "started again",
]
ENGINE_KINDS = [
    {"fingerprint": "1", "max_model_len": 100},
    {"fingerprint": "1", "max_model_len": 10},
    {"fingerprint": "2", "max_model_len": 100, "adapter_fingerprints": {"sql": "3"}},
]


def record(topic, partition, offset, value):
    return SimpleNamespace(
        topic=topic, partition=partition, offset=offset, value=value, timestamp=offset
    )


def token(before, weights, salt):
    """A token id that encodes the tokens before it, the weights, and the owner's random salt."""
    return hash(tuple(before)) % 10**6 * 1000 + int(weights) * 100 + salt


class Call:
    """What a gateway does for one request: fold its events, and send it again if they are lost."""

    def __init__(self, world, request):
        self.world = world
        self.tokens = []
        self.fingerprint = ""
        self.final = None
        self.was_cancelled = False
        self.send(request)

    def send(self, request):
        world = self.world
        request.id = world.random.randbytes(16)
        request.reply.CopyFrom(
            pb.Position(topic=REPLIES, offset=len(world.replies), topic_id=world.reply_id)
        )
        self.request = request
        self.fold = Fold(count=len(self.tokens))
        self.whereabouts = Whereabouts.of("", request)
        world.produce(world.random.choice(list(world.requests)), request)
        world.call_of[request.id] = self
        if self.was_cancelled:
            world.cancelled.add(request.id)

    def send_again(self):
        if not self.final:
            self.world.happened["sent again"] += bool(self.tokens)
            self.world.cancelled.add(self.request.id)
            self.send(continuation(self.request, self.tokens, self.fingerprint, 0))

    def rescue(self):
        """It comes at any time, so most rescues are false alarms. Some go unacknowledged."""
        world = self.world
        if self.final:
            return
        world.happened["rescued"] += bool(self.tokens)
        copy = self.whereabouts.make_copy()
        partition = world.random.choice(list(world.requests))
        world.produce(partition, copy)
        if world.random.random() < 0.8:
            self.whereabouts.on_copy_stored(copy, partition)

    def receive(self, event):
        if event.request_id == self.request.id and self.whereabouts.observe(event, 0):
            self.world.cancelled.add(event.request_id)
        if event.request_id != self.request.id or not self.fold.accept(event):
            return
        self.tokens += event.tokens.ids
        self.fingerprint = self.fingerprint or event.fingerprint
        if event.error.status == 410:
            self.send_again()
        elif event.finish:
            self.final = event


class World:
    """The broker, with its topics and its consumer group, and the gateway's calls."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.requests = {partition: [] for partition in range(3)}
        self.starts = defaultdict(int)  # the first offset that each partition still holds
        self.topic_id = 0
        self.replies = []
        self.reply_id = b"0"
        self.num_replies_read = 0
        self.commits = {}
        self.generation = 0
        self.engines = []
        self.owners = {}
        self.calls = []
        self.call_of = {}
        self.cancelled = set()
        self.given_up = set()  # the requests whose handover timed out
        self.is_faulty = True
        self.happened = Counter()

    def submit(self):
        choose = self.random.choice
        request = pb.Request(
            version=1,
            prompt=[0] * choose([1, 1, 20]),
            sampling={"max_tokens": LENGTH},
            adapter=choose(["", "", "", "sql"]),
            tenant=choose("aaab"),
        )
        self.calls.append(Call(self, request))

    def produce(self, partition, request):
        log = self.requests[partition]
        log.append(record("requests", partition, len(log), request.SerializeToString()))

    def store(self, value):
        self.replies.append(record(REPLIES, 0, len(self.replies), value))
        return len(self.replies) - 1

    def read_a_reply(self):
        if self.num_replies_read < len(self.replies):
            reply = self.replies[self.num_replies_read]
            self.num_replies_read += 1
            for event in pb.EventBatch.FromString(reply.value).events:
                self.call_of[event.request_id].receive(event)

    def delete_requests(self):
        self.requests = {partition: [] for partition in self.requests}
        self.starts.clear()
        self.commits.clear()
        self.topic_id += 1
        for call in self.calls:
            call.send_again()

    def delete_replies(self):
        self.replies = []
        self.num_replies_read = 0
        self.reply_id += b"0"
        for call in self.calls:
            call.send_again()

    def truncate(self):
        partition = self.random.choice(list(self.requests))
        log = self.requests[partition]
        cut = log[self.starts[partition] :]
        self.starts[partition] = len(log)
        for each in cut:
            request = pb.Request.FromString(each.value)
            call = self.call_of[request.id]
            if call.request.id == request.id:
                call.send_again()

    def grow(self):
        self.requests[len(self.requests)] = []

    def rebalance(self):
        """Frozen engines are expelled without knowing it. Most partitions stay where they are."""
        self.generation += 1
        awake = [engine for engine in self.engines if not engine.frozen]
        for partition in self.requests if awake else ():
            if self.owners.get(partition) not in awake or self.random.random() < 0.3:
                self.owners[partition] = self.random.choice(awake)
        if not self.is_faulty:
            self.owners.update(enumerate(awake))
        for engine in awake:
            own = [partition for partition in self.requests if self.owners[partition] is engine]
            self.happened["kept"] += any(
                engine.queue.partitions[p].open_items for p in engine.queue.partitions.keys() & own
            )
            engine.join(own)


class Engine:
    """Plays the consumer, the reply log, the peers and the worker of one engine."""

    def __init__(self, world, kind):
        self.world = world
        self.kind = kind
        self.frozen = False
        self.in_flight = []  # a future for each message that the network has yet to deliver
        adapters = kind.get("adapter_fingerprints", ())
        self.card = pb.ModelCard(**kind, adapters=adapters, features=FEATURES)
        self.positions = {}
        self.paused = {}
        self.running = {}
        self.dropped = {}
        self.topic_id = world.topic_id
        self.task = asyncio.create_task(self.live())

    async def live(self):
        async with asyncio.TaskGroup() as self.tasks:
            self.failover = FailoverHandler(
                worker=self,
                log=self,
                peers=self,
                names=TopicNames("p"),
                cancelled=self.world.cancelled,
                tasks=self.tasks,
            )
            sharing = TenantSharing(tenant_of, may_reorder=lambda: True, look_ahead_bytes=2000)
            self.queue = WorkQueue(self.failover, capacity=3, sharing=sharing)
            await asyncio.Future()

    def notice_deletion(self):
        was_deleted = self.topic_id != self.world.topic_id
        if was_deleted:
            self.world.happened["orphan"] += bool(self.running)
            self.topic_id = self.world.topic_id
            self.positions = {}
            self.queue.forget_topic()
        return was_deleted

    def join(self, partitions):
        self.notice_deletion()
        self.positions = {}
        self.queue.assign(self, self.world.generation, partitions, self.tasks)

    async def network(self):
        """Wait until `act` happens to deliver this message."""
        arrived = asyncio.Future()
        self.in_flight.append(arrived)
        await arrived

    def act(self):
        """Deliver a message, fetch from a partition, or generate a token."""
        choose = self.world.random.choice
        draw = self.world.random.random()
        unpaused = [partition for partition in self.positions if not self.paused[partition]]
        if draw < 0.6 and self.in_flight:
            arrived = choose(self.in_flight)
            self.in_flight.remove(arrived)
            if not arrived.done():
                arrived.set_result(None)
        elif draw < 0.75 and unpaused:
            self.fetch(choose(unpaused))
        elif self.running:
            self.step(choose(list(self.running)))

    def fetch(self, partition):
        """Until it notices a deletion, it reads the new topic at the old one's offsets."""
        log = self.world.requests[partition]
        at = self.positions[partition]
        start = self.world.starts[partition]
        if start <= at <= len(log):
            records = log[at : at + self.world.random.choice([1, 3])]
            self.positions[partition] += len(records)
            self.queue.feed(partition, records)
        elif not self.notice_deletion():
            self.world.happened["truncated"] += 1
            self.queue.restart_at(partition, range(start, len(log)))

    def step(self, request_id):
        history, weights, salt = self.running[request_id]
        event = pb.Event(request_id=request_id, start=len(history.tokens))
        event.tokens.ids.append(token(history.tokens, weights, salt))
        history.extend(event.tokens.ids)
        if request_id in self.world.cancelled:
            event = cancelled_event(request_id)
        elif len(history.tokens) == LENGTH:
            event.finish = pb.FINISH_REASON_LENGTH
        if event.finish:
            del self.running[request_id]
        self.failover.emit([event])

    def start(self, request, history):
        assert len(history.tokens) < LENGTH
        assert len(request.prompt) + LENGTH <= self.card.max_model_len
        assert request.id not in self.running
        adapters = dict(self.card.adapter_fingerprints)
        weights = adapters[request.adapter] if request.adapter else self.card.fingerprint
        self.world.happened["continued"] += bool(history.tokens)
        self.world.happened["handed over"] += bool(history.tokens and request.handovers)
        self.world.happened["started again"] += history is self.dropped.get(request.id)
        self.running[request.id] = history, weights, self.world.random.randrange(100)

    def drop(self, request_id):
        if request_id not in self.running:
            return None
        history, _, _ = self.running.pop(request_id)
        self.dropped[request_id] = history
        return history

    def lose_core(self):
        for request_id in list(self.running):
            self.failover.offer(request_id, was_running=self.world.random.random() < 0.5)
            self.world.happened["moved"] += request_id not in self.running

    def has_healthy_for(self, request):
        return self.world.random.random() < 0.7

    async def hand_over(self, topic, request, is_wanted):
        world = self.world
        while is_wanted():
            await self.network()
            able = [
                partition
                for partition, owner in world.owners.items()
                if not shortfall(request, owner.card, request.fingerprint)
            ]
            if able:
                world.produce(world.random.choice(able), request)
                await self.network()
                if world.random.random() < 0.7:  # else the acknowledgement was lost
                    return True
            elif world.is_faulty and world.random.random() < 0.02:
                world.given_up.add(request.id)
                break
        return False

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
        return span.stop <= len(self.world.replies) and self.world.random.random() < 0.9

    async def topic_ids(self, topics):
        await self.network()
        return {REPLIES: self.world.reply_id}

    async def committed(self, partitions):
        await self.network()
        found = {p: self.world.commits.get(p, Commit(0, "")) for p in partitions}
        self.world.happened["out of order"] += any(commit.out_of_order for commit in found.values())
        await self.network()
        return found

    async def commit(self, generation, commits):
        await self.network()
        if self.notice_deletion() or generation != self.world.generation:
            self.world.happened["zombie"] += 1
            await asyncio.Future()
        self.world.commits.update(commits)
        await self.network()

    async def spans(self, partitions):
        await self.network()
        return {p: range(self.world.starts[p], len(self.world.requests[p])) for p in partitions}

    def seek(self, partition, offset):
        self.positions[partition] = offset

    def set_paused(self, partition, *, paused):
        self.paused[partition] = paused


async def disturb(world):
    """Perhaps submit, cancel or rescue a call, disturb an engine, rebalance, or change a topic."""
    engine = world.random.choice(world.engines)
    draw = world.random.random()
    if draw < 0.04:
        world.submit()
    elif draw < 0.043:
        call = world.random.choice(world.calls)
        call.was_cancelled = True
        world.cancelled.add(call.request.id)
    elif draw < 0.05:
        world.engines.remove(engine)
        engine.task.cancel()
        world.engines.append(Engine(world, engine.kind))
        await asyncio.sleep(0)
    elif draw < 0.06:
        engine.frozen = not engine.frozen
    elif draw < 0.075:
        world.rebalance()
    elif draw < 0.078:
        events = world.delete_requests, world.delete_replies, world.truncate, world.grow
        world.random.choice(events)()
    elif draw < 0.1:
        world.random.choice(world.calls).rescue()
    elif draw < 0.12 and not engine.frozen:
        engine.lose_core()


def is_settled(world):
    """Whether every reply has been read, and every request is committed as done."""
    return world.num_replies_read == len(world.replies) and all(
        world.commits.get(partition) == Commit.of(len(log), open_offsets=[])
        for partition, log in world.requests.items()
    )


async def simulate(seed):
    world = World(seed)
    world.engines = [Engine(world, kind) for kind in ENGINE_KINDS]
    await asyncio.sleep(0)
    world.submit()
    world.rebalance()
    for step in range(100_000):
        if step < FAULTY_STEPS:
            await disturb(world)
        elif step == FAULTY_STEPS:
            world.is_faulty = False
            for engine in world.engines:
                engine.frozen = False
            world.rebalance()
        elif is_settled(world):
            break
        engine = world.random.choice(world.engines)
        if not engine.frozen:
            engine.act()
        if world.random.random() < 0.5:
            world.read_a_reply()
        await asyncio.sleep(0)
        assert not engine.task.done(), engine.task.exception()
    for engine in world.engines:
        engine.task.cancel()
    assert is_settled(world), seed
    return world


def check(world, call):
    got = call.tokens
    final = call.final
    assert got == [token(got[:i], call.fingerprint, each % 100) for i, each in enumerate(got)]
    assert final
    if final.finish == pb.FINISH_REASON_CANCELLED:
        assert call.was_cancelled
    elif final.finish == pb.FINISH_REASON_ERROR:
        assert final.error.status == 503
        assert final.request_id in world.given_up
    else:
        assert len(got) == LENGTH


@pytest.mark.parametrize("first_seed", [0, 70, 140])
async def test_no_schedule_loses_repeats_or_splices_a_token(first_seed):
    happened = Counter()
    for seed in range(first_seed, first_seed + 70):
        world = await simulate(seed)
        for call in world.calls:
            check(world, call)
        happened += world.happened
    assert min(happened[kind] for kind in SITUATIONS) > 10, happened
