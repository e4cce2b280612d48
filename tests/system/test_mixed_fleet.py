"""Engines of one model that differ in their weights, adapters or contexts."""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace

import pytest

from tests.support.adapters import save_adapter
from tests.support.deployment import Deployment, connect, frozen
from tests.support.jobs import Pipeline, names
from tests.support.streams import Reader, client, undisturbed, until
from tests.support.telemetry import scrape
from tests.support.tuning import fine_tune

QUICK = "--kafka-session-timeout=2"
LONG = {"max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(broker, tiny, tmp_path_factory):
    """Its one lasting engine has the adapter and the whole context."""
    adapter = save_adapter(tiny, tmp_path_factory.mktemp("adapter"))
    with Deployment(broker, tiny, QUICK, core="fake", delay=0.005) as deployment:
        gateway = deployment.gateway()
        engine = deployment.engine(f"--lora-modules=sql={adapter}")
        yield SimpleNamespace(
            deployment=deployment, gateway=gateway, engine=engine, api=connect(gateway, 1)
        )
        assert "Traceback" not in gateway.output + engine.output


@contextlib.asynccontextmanager
async def streaming(url, bodies):
    readers = [Reader(body) for body in bodies]
    async with client() as http:
        reading = asyncio.gather(*(reader.start(http, url) for reader in readers))
        await until(lambda: reading.done() or all(len(r.chunks) > 5 for r in readers))
        yield readers
        await reading


def health(api):
    [model] = api.http.get("/health").json()["models"].values()
    return model


async def test_a_lesser_engine_joins_and_takes_nothing_from_the_fleet(fleet):
    api = fleet.api
    bodies = [{"prompt": f"{i} sea", "seed": i, **LONG} for i in range(8)]
    bodies += [body | {"model": "sql"} for body in bodies]
    want = await undisturbed(api.url, bodies)
    with fleet.deployment.engine("--max-model-len=500", "--port=0") as lesser:
        lesser.says("KV cache")
        with contextlib.ExitStack() as thaw:
            thaw.enter_context(frozen(lesser))  # to time its arrival
            async with streaming(api.url, bodies) as readers:
                thaw.close()
        assert [reader.outcome for reader in readers] == want
        metrics = lesser.says(r"Metrics +(\S+)")[1]
        assert scrape(metrics)["tailrace:handovers_total"] > 0

        connect(fleet.gateway, 2)
        assert health(api)["engines_differ_in"] == ["adapters", "max_model_len"]
        assert "a model's engines differ" in fleet.gateway.output
        listed = api.http.get("/v1/models").json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in listed][1:] == [("sql", 8192)]
        for index in range(8):
            assert api.ask(prompt=[index] * 600, max_tokens=1)
            assert api.ask(prompt=[index], max_tokens=1, model="sql")["model"] == "sql"

        # With only the lesser engine up, what it cannot serve waits, or is told to come back.
        pipeline = Pipeline(fleet.deployment)
        with frozen(fleet.engine):
            connect(fleet.gateway, 1)
            error = api.post(prompt="a", model="sql").json()["error"]
            assert (error["code"], "the adapter 'sql'" in error["message"]) == (503, True)
            await pipeline.spread(adapted := names("sql", 300), model="sql")
            await pipeline.spread(long := names("long", 2), prompt=[7] * 600)
            await pipeline.spread(plain := names("plain", 8))
            await pipeline.answers(plain)
        await pipeline.answers(adapted + long)


async def test_an_answer_goes_on_only_with_the_weights_that_it_began_with(broker, tiny, tmp_path):
    tuned = fine_tune(tiny, tmp_path / "tuned")
    twin = shutil.copytree(tiny, tmp_path / "twin")
    bodies = [{"prompt": f"{i} sea", "seed": i, "n": 1 + i % 2, **LONG} for i in range(4)]
    name = f"--served-model-name={tiny}"
    with Deployment(broker, tiny, QUICK, core="paced") as deployment:
        gateway, victim = deployment.gateway(), deployment.engine()
        other = deployment.engine(name, "--handover-timeout=8", model=tuned)
        heir = deployment.engine(name, model=twin)
        for engine in victim, other, heir:
            engine.says("Serving")
        api = connect(gateway, 3)
        assert health(api)["engines_differ_in"] == ["weights"]
        assert len({engine["fingerprint"] for engine in api.engines()}) == 2

        with contextlib.ExitStack() as thaw_heir, contextlib.ExitStack() as thaw_other:
            thaw_heir.enter_context(frozen(heir))
            thaw_other.enter_context(frozen(other))
            want = await undisturbed(connect(gateway, 1).url, bodies)
            async with streaming(api.url, bodies) as readers:
                victim.process.kill()
                thaw_other.close()
                await until(lambda: any(len(e["partitions"]) == 4 for e in others(api, victim)))
                await asyncio.sleep(1)
                thaw_heir.close()
        assert [reader.outcome for reader in readers] == want

        with contextlib.ExitStack() as thaw_other:
            thaw_other.enter_context(frozen(other))
            await until(lambda: [len(e["partitions"]) for e in api.engines()] == [4])
            async with streaming(api.url, bodies[:1]) as [reader]:
                heir.process.kill()
                thaw_other.close()
        assert reader.error["code"] == 503
        assert "the weights that this answer began with" in reader.error["message"]
        assert await undisturbed(api.url, bodies[:1]) != want[:1]


def others(api, engine):
    return [each for each in api.engines() if f"-{engine.process.pid}-" not in each["id"]]
