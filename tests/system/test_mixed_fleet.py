"""Engines of one model that differ in their weights, adapters or contexts."""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace

import pytest

from tests.support.adapters import save_adapter
from tests.support.deployment import (
    REQUEST_PARTITIONS,
    SHORT_SESSION,
    Deployment,
    connect,
    frozen,
    status_of,
)
from tests.support.jobs import Pipeline, names
from tests.support.streams import Reader, client, undisturbed, until
from tests.support.telemetry import scrape
from tests.support.tuning import fine_tune

LONG = {"max_tokens": 1000, "ignore_eos": True}
MEDIUM = {"max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(broker, tiny, tmp_path_factory):
    """A gateway, and one engine that has the adapter and the whole context."""
    adapter = save_adapter(tiny, tmp_path_factory.mktemp("adapter"))
    with Deployment(broker, tiny, SHORT_SESSION, core="fake", delay=0.005) as deployment:
        gateway = deployment.gateway()
        engine = deployment.engine(f"--lora-modules=sql={adapter}")
        yield SimpleNamespace(
            deployment=deployment, gateway=gateway, engine=engine, api=connect(gateway, 1)
        )
        assert "Traceback" not in gateway.output + engine.output


@contextlib.asynccontextmanager
async def streaming(url, bodies):
    """Run the block while every body is streaming, and then read the streams to their ends."""
    readers = [Reader(body) for body in bodies]
    async with client() as http:
        reading = asyncio.gather(*(reader.start(http, url) for reader in readers))
        await until(lambda: reading.done() or all(len(r.chunks) > 5 for r in readers))
        assert not any(reader.done for reader in readers)
        yield readers
        await reading


def health(api):
    [model] = api.http.get("/health").json()["models"].values()
    return model


async def test_an_engine_that_can_serve_less_joins_and_the_fleet_still_serves_everything(fleet):
    api = fleet.api
    bodies = [{"prompt": f"{i} sea", "seed": i, **LONG} for i in range(8)]
    bodies += [body | {"model": "sql"} for body in bodies]
    want = await undisturbed(api.url, bodies)
    with fleet.deployment.engine("--max-model-len=500", "--port=0") as limited:
        limited.says("KV cache")
        with frozen(limited) as thaw:  # so that it joins in the middle of the streams
            async with streaming(api.url, bodies) as readers:
                thaw()
        assert [reader.outcome for reader in readers] == want
        metrics = limited.says(r"Metrics +(\S+)")[1]
        assert scrape(metrics)["tailrace:handovers_total"] > 0

        connect(fleet.gateway, 2)
        assert health(api)["engines_differ_in"] == ["adapters", "max_model_len"]
        assert "a model's engines differ" in fleet.gateway.output
        listed = api.http.get("/v1/models").json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in listed][1:] == [("sql", 8192)]
        for index in range(8):
            assert api.ask(prompt=[index] * 600, max_tokens=1)
            assert api.ask(prompt=[index], max_tokens=1, model="sql")["model"] == "sql"

        # With only the limited engine up, the jobs that it cannot serve wait, and calls get 503.
        pipeline = Pipeline(fleet.deployment)
        adapted = names("sql", 300)
        long = names("long", 2)
        plain = names("plain", 8)
        with frozen(fleet.engine):
            connect(fleet.gateway, 1)
            error = api.post(prompt="a", model="sql").json()["error"]
            assert error["code"] == 503
            assert "the adapter 'sql'" in error["message"]
            await pipeline.spread(adapted, model="sql")
            await pipeline.spread(long, prompt=[7] * 600)
            await pipeline.spread(plain)
            await pipeline.answers(plain)
        await pipeline.answers(adapted + long)


async def test_an_answer_goes_on_only_with_the_weights_that_it_began_with(broker, tiny, tmp_path):
    tuned = fine_tune(tiny, tmp_path / "tuned")
    copy = shutil.copytree(tiny, tmp_path / "twin")
    bodies = [{"prompt": f"{i} sea", "seed": i, "n": 1 + i % 2, **MEDIUM} for i in range(4)]
    name = f"--served-model-name={tiny}"
    with Deployment(broker, tiny, SHORT_SESSION, core="paced") as deployment:
        gateway = deployment.gateway()
        victim = deployment.engine()
        other = deployment.engine(name, "--handover-timeout=8", model=tuned)
        twin = deployment.engine(name, model=copy)
        for engine in victim, other, twin:
            engine.says("Serving")
        api = connect(gateway, 3)
        assert health(api)["engines_differ_in"] == ["weights"]
        assert len({engine["fingerprint"] for engine in api.engines()}) == 2

        # The engine with other weights inherits the streams, and holds them until the twin is back.
        with frozen(twin) as thaw_twin, frozen(other) as thaw_other:
            want = await undisturbed(connect(gateway, 1).url, bodies)
            async with streaming(api.url, bodies) as readers:
                victim.process.kill()
                thaw_other()
                await until(lambda: owns_every_partition(api, other))
                await asyncio.sleep(1)
                thaw_twin()
        assert [reader.outcome for reader in readers] == want

        # With no twin left, a stream fails instead of going on with other weights.
        with frozen(other) as thaw_other:
            await until(lambda: len(api.engines()) == 1 and owns_every_partition(api, twin))
            async with streaming(api.url, bodies[:1]) as [reader]:
                twin.process.kill()
                thaw_other()
        assert reader.error["code"] == 503
        assert "the weights that this answer began with" in reader.error["message"]
        assert await undisturbed(api.url, bodies[:1]) != want[:1]


def owns_every_partition(api, engine):
    status = status_of(api, engine)
    return status is not None and len(status["partitions"]) == REQUEST_PARTITIONS
