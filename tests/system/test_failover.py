"""Faults in real processes around a real broker. Each stream must equal an undisturbed run.

The tests share one fleet, and are ordered so that few processes have to be started for it.
"""

import asyncio
import contextlib
import json
import re
import signal
from typing import NamedTuple

import pytest

from ops.kafka.cluster import Cluster, free_ports
from tailrace_engine.kv_cache.system_limits import WEIGHTS_SUFFIX
from tests.support.api import Api
from tests.support.deployment import (
    REQUEST_PARTITIONS,
    SHORT_SESSION,
    Deployment,
    connect,
    frozen,
    status_of,
)
from tests.support.processes import Service, wait_for
from tests.support.schemas import closed
from tests.support.streams import Reader, client, undisturbed, until

SAMPLED = {"max_tokens": 700, "ignore_eos": True, "temperature": 1.2, "top_p": 0.95}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.2}
WITH_GRAMMARS = slice(5, 7)
# By default, a broker that was killed cannot come back until its 9 s session has expired.
QUICK_BROKER_RESTART = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 300}


class Case(NamedTuple):
    body: dict
    outcome: tuple  # what a server without Kafka answers


class Fleet:
    """Services that pass from one test to the next. Those that a test ended are replaced."""

    def __init__(self, deployment):
        self.deployment = deployment
        self.gateways = []
        self.engines = []

    def resize(self, *, gateways=1, engines=1):
        self.gateways = with_count(self.gateways, gateways, start=self.deployment.gateway)
        self.engines = with_count(self.engines, engines, start=self.deployment.engine)

    def connect(self, gateway=None, engines=None):
        """A gateway's API, once it sees that the engines share all the partitions."""
        api = Api((gateway or self.gateways[0]).url)

        def is_settled():
            statuses = [status_of(api, engine) for engine in engines or self.engines]
            counts = [len(status["partitions"]) if status else 0 for status in statuses]
            return all(counts) and sum(counts) == REQUEST_PARTITIONS

        wait_for(is_settled, 60, "the engines to share the partitions")
        return api


def with_count(services, count, start):
    alive = [service for service in services if service.process.poll() is None]
    for extra in alive[count:]:
        extra.stop()
    return alive[:count] + [start() for _ in range(count - len(alive))]


@pytest.fixture(scope="module")
def fleet(broker, tiny):
    with Deployment(broker, tiny, SHORT_SESSION, core="paced", delay=0.005) as deployment:
        fleet = Fleet(deployment)
        fleet.resize()  # they start while `cases` is computed
        yield fleet


@pytest.fixture(scope="module")
def cases(tiny):
    bodies = [{"prompt": f"{i} to the sea " * 4, "seed": i, **SAMPLED} for i in range(12)]
    bodies[0] |= PENALTIES
    bodies[1] |= {"n": 3}
    bodies[2] |= {"temperature": 0}
    bodies[3] = {"messages": [{"role": "user", "content": "the"}], "seed": 3, "n": 2, **SAMPLED}
    digits = {"type": "array", "items": {"enum": list(range(10))}, "minItems": 150, "maxItems": 150}
    tool = {"type": "function", "function": {"name": "count", "parameters": closed(digits=digits)}}
    bodies[5] |= {"structured_outputs": {"json": digits}}
    bodies[6] = bodies[3] | {"tools": [tool], "tool_choice": tool, "n": 1}
    with Service("serve", tiny, "--port=0") as server:
        text = Api(server.url).ask(**bodies[4])["choices"][0]["text"]
        bodies[4] |= {"stop": text[-60:-50]}
        outcomes = asyncio.run(undisturbed(server.url, bodies))
    choices, _, _ = outcomes[4]
    _, _, finish_reason = choices[0]
    assert finish_reason == "stop"
    return [Case(body, outcome) for body, outcome in zip(bodies, outcomes, strict=True)]


@contextlib.asynccontextmanager
async def midstream(url, cases, **options):
    """Run the block while every case is streaming, and then check every outcome."""
    readers = [Reader(case.body | options) for case in cases]
    async with client() as http:
        reading = asyncio.gather(*(reader.start(http, url) for reader in readers))
        await until(lambda: reading.done() or all(len(r.chunks) > 20 for r in readers))
        assert not any(reader.done or reader.error for reader in readers)
        yield http, readers, reading
        await reading
    assert [reader.outcome for reader in readers] == [case.outcome for case in cases]


def is_busy(api, engine):
    status = status_of(api, engine)
    return bool(status and status["running"])


def rescues(api):
    return float(
        re.search(r"^tailrace:rescues_total (\S+)", api.http.get("/metrics").text, re.M)[1]
    )


async def test_an_engine_joins_under_load(fleet, cases):
    fleet.resize(engines=1)
    api = fleet.connect()
    fleet.resize(engines=2)
    newcomer = fleet.engines[1]
    newcomer.says("KV cache")
    with frozen(newcomer) as thaw:  # so that it joins in the middle of the streams
        async with midstream(api.url, cases):
            thaw()
            await until(lambda: is_busy(api, newcomer), 30)


async def test_an_engine_is_frozen_past_its_session_and_wakes_as_a_zombie(fleet, cases):
    fleet.resize(engines=2)
    api = fleet.connect()
    victim = fleet.engines[1]
    async with midstream(api.url, cases) as (_, readers, _):
        await until(lambda: is_busy(api, victim))
        with frozen(victim):
            await asyncio.sleep(0.5)  # until its last events have arrived
            counts = {reader: len(reader.chunks) for reader in readers}
            await until(lambda: all(r.done or len(r.chunks) > counts[r] for r in readers))
            survivor = fleet.engines[0]
            await until(lambda: len(status_of(api, survivor)["partitions"]) == REQUEST_PARTITIONS)
    assert max(reader.longest_stall for reader in readers) > 0.5
    async with midstream(fleet.connect().url, cases):
        await until(lambda: is_busy(api, victim))


@pytest.mark.parametrize("fault", [signal.SIGTERM, signal.SIGKILL], ids=lambda fault: fault.name)
async def test_an_engine_is_lost(fleet, cases, fault):
    fleet.resize(engines=2)
    api = fleet.connect()
    victim = fleet.engines[1]
    async with midstream(api.url, cases):
        await until(lambda: is_busy(api, victim))
        victim.process.send_signal(fault)
    assert victim.process.wait(10) == (0 if fault == signal.SIGTERM else -fault)
    assert "Traceback" not in victim.output
    await until(lambda: status_of(api, victim) is None)


async def test_streams_wait_neither_for_a_core_nor_for_a_session(broker, tiny, cases):
    """The session outlasts the test, and the new core is frozen, so neither can end a wait."""
    flag = "--kafka-session-timeout=300"
    with Deployment(broker, tiny, flag, core="paced", delay=0.005) as deployment:
        fleet = Fleet(deployment)
        fleet.resize(engines=2)
        api = fleet.connect()
        victim = fleet.engines[1]

        async with midstream(api.url, cases) as (_, _, reading):
            await until(lambda: is_busy(api, victim))
            [core] = victim.children()
            core.kill()
            await until(lambda: set(victim.children()) - {core})
            [new_core] = set(victim.children()) - {core}
            new_core.suspend()
            await reading
            new_core.resume()
        await until(lambda: not status_of(api, victim)["stalled"])
        assert any(each.path.endswith(WEIGHTS_SUFFIX) for each in new_core.memory_maps())

        # This is a false alarm: the engine wakes with its partitions, and goes on writing.
        async with midstream(api.url, cases) as (_, readers, _):
            await until(lambda: is_busy(api, victim))
            before = rescues(api)
            with frozen(victim):
                await until(lambda: rescues(api) > before)
            assert not all(reader.done for reader in readers)
        await until(lambda: not is_busy(api, victim))

        async with midstream(api.url, cases):
            await until(lambda: is_busy(api, victim))
            victim.process.kill()
        assert "Traceback" not in "".join(each.output for each in fleet.gateways + fleet.engines)


async def test_a_schema_and_a_tool_call_survive_the_kill_of_their_only_engine(fleet, cases):
    fleet.resize(engines=2)
    fleet.connect()
    victim, heir = fleet.engines
    with frozen(heir) as thaw:
        api = fleet.connect(engines=[victim])
        async with midstream(api.url, cases[WITH_GRAMMARS]) as (_, readers, _):
            victim.process.kill()
            victim.process.wait()
            thaw()
    assert all(reader.longest_stall > 1 for reader in readers)


async def test_responses_and_messages_survive_the_kill_of_their_only_engine(fleet):
    fleet.resize(engines=2)
    fleet.connect()
    victim, heir = fleet.engines
    turns = [{"role": "user", "content": "the"}]
    bodies = {"/v1/responses": {"input": turns}, "/v1/messages": {"messages": turns}}

    async def texts(http, url):
        async def text(path):
            body = bodies[path] | SAMPLED | {"seed": 1, "stream": True}
            lines = (await http.post(url + path, json=body)).text.split("\n")
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
            assert events[-1]["type"] in ("response.incomplete", "message_stop")
            pieces = [event["delta"] for event in events[:-2] if "delta" in event]
            return "".join(each if isinstance(each, str) else each["text"] for each in pieces)

        return await asyncio.gather(*map(text, bodies))

    async with client() as http:
        with frozen(heir) as thaw:
            api = fleet.connect(engines=[victim])
            reading = asyncio.create_task(texts(http, api.url))
            await until(lambda: is_busy(api, victim))
            assert not reading.done()
            victim.process.kill()
            victim.process.wait()
            thaw()
        assert len({*await reading, *await texts(http, api.url)}) == 1


async def test_a_gateway_is_killed_and_another_resumes_its_streams(fleet, cases):
    fleet.resize(gateways=2)
    survivor, victim = fleet.gateways
    other_url = fleet.connect(survivor).url
    url = fleet.connect(victim).url
    async with midstream(url, cases, resumable=True) as (http, readers, reading):
        victim.process.kill()
        await reading
        assert not any(reader.done for reader in readers)
        await asyncio.gather(*(reader.resume(http, other_url) for reader in readers))
    for reader in readers:
        assert reader.ids == [str(i + 1) for i in range(len(reader.chunks))]


def test_a_response_goes_on_at_another_gateway_after_its_own_is_killed(fleet):
    fleet.resize(gateways=2)
    survivor, victim = fleet.gateways
    sampling = {"seed": 1, "max_output_tokens": 20}
    first = (
        fleet.connect(victim).http.post("/v1/responses", json={"input": "the", **sampling}).json()
    )
    victim.process.kill()
    victim.process.wait()

    def answer(**fields):
        response = fleet.connect(survivor).http.post("/v1/responses", json=fields | sampling).json()
        return response["usage"]["input_tokens"], response["output"][0]["content"]

    turns = [
        {"role": "user", "content": "the"},
        *first["output"],
        {"role": "user", "content": "sea"},
    ]
    assert answer(previous_response_id=first["id"], input="sea") == answer(input=turns)


async def test_a_gateway_drains_on_sigterm(fleet, cases):
    fleet.resize()
    [gateway] = fleet.gateways
    api = fleet.connect()
    async with midstream(api.url, cases):
        gateway.process.terminate()
        await until(lambda: api.http.get("/health").status_code == 503)
    assert gateway.process.wait(10) == 0
    assert "Traceback" not in gateway.output


async def test_a_broker_that_comes_late_is_killed_and_comes_back(tiny, cases, tmp_path):
    cluster = Cluster(tmp_path, free_ports(1), QUICK_BROKER_RESTART)
    with contextlib.ExitStack() as stack:
        stack.push(cluster)  # stops it at the end, without starting it now
        deployment = stack.enter_context(Deployment(cluster.address, tiny, core="paced"))
        gateway = deployment.gateway()
        engine = deployment.engine()
        api = connect(gateway, engines=0)

        def reports_the_outage():
            error = api.post(prompt="a", max_tokens=1).json().get("error", {})
            health = api.http.get("/health")
            return (
                error.get("code") == 503
                and "connection refused" in error["message"]
                and health.status_code == 503
                and "refused" in health.text
            )

        await until(reports_the_outage)
        [node] = cluster.nodes
        node.launch()
        async with midstream(connect(gateway, engines=1).url, cases):
            node.stop()
            await until(reports_the_outage)
            node.launch()
        assert connect(gateway, engines=1).ask(prompt="a", seed=1)["usage"]["completion_tokens"]
        assert "Traceback" not in gateway.output + engine.output
