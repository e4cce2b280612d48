"""What every bus promises, checked with a real worker and core around a fake model."""

import asyncio
import contextlib
import os
import time
from types import SimpleNamespace

import pytest
import pytest_asyncio

from tailrace.runtime.lifecycle import running
from tailrace_engine.messages import Sampling
from tailrace_engine.settings import EngineSettings
from tailrace_engine.worker.worker import EngineWorker
from tailrace_shared.bus.kafka.client.connection import Connection
from tailrace_shared.bus.kafka.engine.bus import KafkaEngineBus
from tailrace_shared.bus.kafka.gateway.bus import KafkaGatewayBus
from tailrace_shared.bus.kafka.settings import IntakeSettings, KafkaSettings
from tailrace_shared.bus.memory import MemoryBus
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.events import HistoryFold, now_ms
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1 import events_pb2 as pb
from tests.support.fakes import CRASH_SEED, HANG_SEED, FakeCoreFactory, expected_output
from tests.support.streams import until

KEY = "fake-0"
VOCAB = 301
POOL_SIZE = 4
pytestmark = pytest.mark.asyncio(loop_scope="module")


def request(tokens=20, seed=1, prompt=(1, 2, 3), seconds=60, **fields):
    sampling = pb.SamplingParams(max_tokens=tokens, seed=seed, top_p=1, repetition_penalty=1)
    return pb.Request(
        version=1,
        id=os.urandom(16),
        prompt=prompt,
        sampling=sampling,
        deadline_ms=now_ms() + round(seconds * 1000),
        **fields,
    )


def expected(each):
    sampling = Sampling(each.sampling.max_tokens, seed=each.sampling.seed)
    return expected_output(each.prompt, sampling, VOCAB)


class Call:
    def __init__(self, bus, *requests):
        self.bus = bus
        self.requests = requests
        self.folds = {each.id: HistoryFold() for each in requests}
        self.finals = {}

    def sink(self, event):
        fold = self.folds.get(event.request_id)
        if fold:
            fold.accept(event)
            if fold.fold.ended:
                self.finals.setdefault(event.request_id, event)

    def tokens(self, index=0):
        return self.folds[self.requests[index].id].history.tokens

    async def submit(self):
        self.position = await self.bus.submit(KEY, self.requests, self.sink)
        return self

    async def end(self):
        await until(lambda: len(self.finals) == len(self.requests))
        self.bus.release(self.requests)
        return [self.finals[each.id] for each in self.requests]

    async def check(self):
        assert {event.finish for event in await self.end()} == {pb.FINISH_REASON_LENGTH}
        for index, each in enumerate(self.requests):
            assert self.tokens(index) == expected(each)


def is_served(bus):
    with contextlib.suppress(UnavailableError):
        return bus.engines(KEY)


def is_idle(worker):
    load = worker.load
    gauges = [load.running, load.waiting, load.backlog, load.kv_cache_usage, load.stalled]
    return not any(gauges)


@contextlib.asynccontextmanager
async def serving(gateway_bus, engine_bus):
    """Yields the gateway's end of a bus and the worker behind it, once requests can be served."""
    ready = asyncio.Future()
    stop = asyncio.Event()

    async def serve():  # one task, since a fixture's set-up and tear-down run in different ones
        settings = EngineSettings(step_timeout=0.5)
        worker = EngineWorker(engine_bus, FakeCoreFactory(), pb.ModelCard(key=KEY), settings)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(worker.close)
            await worker.ready()
            await stack.enter_async_context(running(worker.run()))
            if gateway_bus is not engine_bus:
                await stack.enter_async_context(running(gateway_bus.run()))
            await until(lambda: is_served(gateway_bus))
            ready.set_result(worker)
            await stop.wait()

    task = asyncio.create_task(serve())
    await asyncio.wait([task, ready], return_when=asyncio.FIRST_COMPLETED)
    if not task.done():
        yield SimpleNamespace(bus=gateway_bus, worker=ready.result())
    stop.set()
    await task


def serving_on_kafka(broker, pool_size):
    prefix = f"t{os.urandom(4).hex()}"
    settings = KafkaSettings(broker, prefix, request_partitions=2, kafka_session_timeout=10)
    lifetime = LifetimeSettings()
    return serving(
        KafkaGatewayBus(Connection(settings), lifetime, [KEY], "gateway", pool_size),
        KafkaEngineBus(Connection(settings), lifetime, IntakeSettings()),
    )


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def memory():
    bus = MemoryBus(LifetimeSettings())
    async with serving(bus, bus) as served:
        yield served


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def kafka_per_request(broker):
    async with serving_on_kafka(broker, POOL_SIZE) as served:
        yield served


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def kafka_shared(broker):
    async with serving_on_kafka(broker, pool_size=0) as served:
        yield served


@pytest.fixture(params=["memory", "kafka_per_request", "kafka_shared"])
def served(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bus(served):
    return served.bus


@pytest.fixture
def worker(served):
    return served.worker


async def test_engines_publish_their_cards(bus):
    [engine] = bus.engines(KEY)
    assert (engine.card.vocab_size, engine.card.max_model_len) == (VOCAB, 8192)
    with pytest.raises(UnavailableError, match="no engine is serving other"):
        bus.engines("other")
    with pytest.raises(UnavailableError):
        await bus.submit("other", [request()], print)


async def test_more_calls_than_reply_topics_each_get_their_own_tokens(bus):
    seeds = range(POOL_SIZE * 8)
    calls = [Call(bus, request(seed=i), request(30, seed=i, prompt=[i])) for i in seeds]
    await asyncio.gather(*(call.submit() for call in calls))
    for call in calls:
        await call.check()


async def test_a_stall_of_the_event_loop_is_not_taken_for_an_outage(
    memory, kafka_per_request, kafka_shared
):
    """The buses share one event loop, so one stall tests them all."""
    calls = [Call(each.bus, request()) for each in (memory, kafka_per_request, kafka_shared)]
    submitting = asyncio.gather(*(call.submit() for call in calls))
    await asyncio.sleep(0)
    time.sleep(5.2)  # noqa: ASYNC251 - as a burst of requests would
    for call in calls:
        assert call.bus.engines(KEY)
    await submitting
    for call in calls:
        await call.check()


async def test_a_cancel_ends_only_its_request(bus, worker):
    before = worker.load
    call = await Call(bus, request(8000), request(300)).submit()
    await until(call.tokens)
    bus.cancel(call.requests[0], "enough")
    finals = await call.end()
    assert [e.finish for e in finals] == [pb.FINISH_REASON_CANCELLED, pb.FINISH_REASON_LENGTH]
    assert call.tokens(1) == expected(call.requests[1])
    await until(lambda: is_idle(worker))
    generated = worker.load.generated_tokens - before.generated_tokens
    assert len(call.tokens(0)) + 300 <= generated < 8000 + 300


async def test_a_cancel_that_arrives_before_its_request_still_ends_it(bus):
    call = Call(bus, request(8000))
    bus.cancel(call.requests[0], "too soon")
    await call.submit()
    assert (await call.end())[0].finish == pb.FINISH_REASON_CANCELLED


async def test_an_expired_request_is_never_computed(bus):
    call = await Call(bus, request(seconds=-1)).submit()
    [final] = await call.end()
    assert final.error.status == 504
    assert call.tokens() == []


async def test_a_deadline_ends_a_running_request(bus):
    call = await Call(bus, request(8000, seconds=0.5)).submit()
    assert (await call.end())[0].error.status == 504


async def test_a_bad_request_fails_alone(bus):
    good = await Call(bus, request(100)).submit()
    bad = await Call(bus, request(prompt=[VOCAB])).submit()
    [final] = await bad.end()
    assert final.error.status == 400
    assert final.error.param == "prompt"
    await good.check()


async def test_a_released_call_gets_no_more_events(bus):
    gone = await Call(bus, request(200)).submit()
    bus.release(gone.requests)
    count = len(gone.tokens())
    longer = await Call(bus, request(250)).submit()
    await longer.check()
    assert len(gone.tokens()) == count < 200


async def test_a_resumable_call_is_replayed_while_it_runs_and_afterwards(bus):
    call = await Call(bus, request(200, context=b"ours"), request(100, seed=2)).submit()
    for _ in "while it runs", "afterwards":
        first = await bus.lookup(call.position)
        assert (first.id, first.context) == (call.requests[0].id, b"ours")
        again = Call(bus, *call.requests)
        async with contextlib.aclosing(bus.replay(first)) as batches:
            while len(again.finals) < 2:
                for event in await anext(batches):
                    again.sink(event)
        await call.check()
        assert again.finals == call.finals
        assert again.folds == call.folds


async def test_a_lookup_of_a_position_that_holds_nothing_gets_404(bus):
    call = await Call(bus, request()).submit()
    await call.check()
    for wrong in pb.Position(topic=call.position.topic, offset=10**9), pb.Position(topic="x/y"):
        with pytest.raises(RequestError) as caught:
            await bus.lookup(wrong)
        assert caught.value.status == 404


async def test_requests_outlive_their_core(bus, worker):
    call = await Call(bus, request(400)).submit()
    await until(call.tokens)
    worker.core.kill()
    await call.check()


async def test_a_dead_cores_requests_go_on_at_once_at_another_engine_in_memory():
    bus = MemoryBus(LifetimeSettings())
    async with serving(bus, bus) as first:
        call = await Call(bus, request(800)).submit()
        async with serving(bus, bus) as second:
            await until(lambda: len(bus.engines(KEY)) == 2)
            first.worker.core.kill()
            await call.check()
            assert second.worker.load.failovers == 1


@pytest.mark.parametrize("seed", [CRASH_SEED, HANG_SEED])
async def test_a_request_that_keeps_killing_cores_fails_and_its_batch_mates_do_not(bus, seed):
    mates = await Call(bus, request(500), request(500, seed=2)).submit()
    killer = await Call(bus, request(seed=seed)).submit()
    [final] = await killer.end()
    assert final.error.status == 500
    assert "killed its engine" in final.error.message
    await mates.check()
