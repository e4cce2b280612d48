"""Faults in real processes around a real broker. Each stream must equal an undisturbed run."""

import asyncio
import contextlib
import os
import signal

import pytest

from ops.kafka.cluster import Cluster, free_ports
from tests.support.deployment import Deployment, connect
from tests.support.processes import Service
from tests.support.schemas import closed
from tests.support.streams import Reader, client, undisturbed, until

QUICK = "--kafka-session-timeout=2"
LENGTH = 700
SAMPLED = {"max_tokens": LENGTH, "ignore_eos": True, "temperature": 1.2, "top_p": 0.95}
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.1, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def cases(tiny):
    """Request bodies, and what an embedded server answers."""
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
        text = asyncio.run(undisturbed(server.url, [bodies[4]]))[0][0][0][0]
        bodies[4] |= {"stop": text[-60:-50]}
        outcomes = asyncio.run(undisturbed(server.url, bodies))
    assert outcomes[4][0][0][2] == "stop"
    return bodies, outcomes


@pytest.fixture(scope="module")
def shared(broker, tiny):
    with Deployment(broker, tiny, QUICK, core="paced", delay=0.005) as deployment:
        yield deployment, deployment.gateway(), deployment.engine()


@contextlib.asynccontextmanager
async def midstream(url, cases, **more):
    """The body runs while every stream is under way."""
    bodies, outcomes = cases
    readers = [Reader(body | more) for body in bodies]
    async with client() as http:
        reading = asyncio.gather(*(reader.start(http, url) for reader in readers))
        await until(lambda: reading.done() or all(len(r.chunks) > 20 for r in readers))
        assert not any(reader.done or reader.error for reader in readers)
        yield http, readers, reading
        await reading
    assert [reader.outcome for reader in readers] == outcomes


def is_busy(api, engine):
    return any(f"-{engine.process.pid}-" in e["id"] and e["running"] for e in api.engines())


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGTERM], ids=lambda s: s.name)
async def test_an_engine_is_lost(shared, cases, fault):
    deployment, gateway, _ = shared
    with deployment.engine() as victim:
        api = connect(gateway, 2)
        async with midstream(api.url, cases):
            await until(lambda: is_busy(api, victim))
            victim.process.send_signal(fault)
        assert victim.process.wait(10) == (0 if fault == signal.SIGTERM else -fault)
        assert "Traceback" not in victim.output
    connect(gateway, 1)


async def test_a_schema_and_a_tool_call_survive_the_kill_of_their_only_engine(broker, tiny, cases):
    with Deployment(broker, tiny, QUICK, core="paced") as deployment:
        gateway, victim, heir = deployment.gateway(), deployment.engine(), deployment.engine()
        connect(gateway, 2)
        os.killpg(heir.process.pid, signal.SIGSTOP)
        async with midstream(connect(gateway, 1).url, [each[5:7] for each in cases]):
            victim.process.kill()
            os.killpg(heir.process.pid, signal.SIGCONT)


async def test_an_engine_is_frozen_past_its_session_and_wakes_as_a_zombie(shared, cases):
    deployment, gateway, _ = shared
    with deployment.engine() as victim:
        api = connect(gateway, 2)
        async with midstream(api.url, cases) as (_, readers, _):
            await until(lambda: is_busy(api, victim))
            os.killpg(victim.process.pid, signal.SIGSTOP)
            await asyncio.sleep(0.5)
            counts = [len(reader.chunks) for reader in readers]
            await until(
                lambda: all(
                    r.done or len(r.chunks) > n for r, n in zip(readers, counts, strict=True)
                )
            )
            assert not all(reader.done for reader in readers)
            os.killpg(victim.process.pid, signal.SIGCONT)
        assert max(reader.longest_stall for reader in readers) > 1
        async with midstream(connect(gateway, 2).url, cases):
            await until(lambda: is_busy(api, victim))


async def test_an_engine_joins_under_load(shared, cases):
    deployment, gateway, _ = shared
    api = connect(gateway, 1)
    with deployment.engine() as newcomer:
        newcomer.says("KV cache")
        os.killpg(newcomer.process.pid, signal.SIGSTOP)  # to time its arrival
        async with midstream(api.url, cases):
            os.killpg(newcomer.process.pid, signal.SIGCONT)
            await until(lambda: is_busy(api, newcomer), 30)


async def test_a_gateway_is_killed_and_another_resumes_its_streams(shared, cases):
    deployment, survivor, _ = shared
    with deployment.gateway() as victim:
        url, other = connect(victim, 1).url, connect(survivor, 1).url
        async with midstream(url, cases, resumable=True) as (http, readers, reading):
            victim.process.kill()
            await reading
            assert not any(reader.done for reader in readers)
            await asyncio.gather(*(reader.resume(http, other) for reader in readers))
    for reader in readers:
        assert reader.ids == [str(i + 1) for i in range(len(reader.chunks))]


async def test_a_gateway_drains_on_sigterm(shared, cases):
    with shared[0].gateway() as leaving:
        api = connect(leaving, 1)
        async with midstream(api.url, cases):
            leaving.process.terminate()
            await until(lambda: api.http.get("/health").status_code == 503)
        assert leaving.process.wait(10) == 0
        assert "Traceback" not in leaving.output


async def test_a_broker_that_comes_late_is_killed_and_comes_back(tiny, cases, tmp_path):
    cluster = Cluster(tmp_path, free_ports(1))
    with contextlib.ExitStack() as stack:
        stack.push(cluster)
        deployment = stack.enter_context(Deployment(cluster.address, tiny, core="paced"))
        gateway, engine = deployment.gateway(), deployment.engine()
        api = connect(gateway, 0)

        def refuses():
            error = api.post(prompt="a", max_tokens=1).json().get("error", {})
            health = api.http.get("/health")
            named = "connection refused" in error.get("message", "") and "refused" in health.text
            return named and (error["code"], health.status_code) == (503, 503)

        await until(refuses)
        [node] = cluster.nodes
        node.launch()
        async with midstream(connect(gateway, 1).url, cases):
            node.stop()
            await until(refuses)
            node.launch()
        assert connect(gateway, 1).ask(prompt="a", seed=1)["usage"]["completion_tokens"]
        assert "Traceback" not in gateway.output + engine.output
