"""A job ends only with an answer or a lasting error, and no caller holds up the others."""

import asyncio
import contextlib
import json
import shutil
from types import SimpleNamespace

import httpx
import pytest

from tailrace_engine.messages import Sampling
from tests.support import checkpoints, kafka
from tests.support.adapters import save_adapter
from tests.support.deployment import Deployment, connect, frozen
from tests.support.fakes import FakeCoreFactory, expected_output
from tests.support.jobs import Pipeline, finals, job, names, text
from tests.support.streams import until
from tests.support.telemetry import scrape


@pytest.fixture(scope="module")
def fleet(broker, tiny, tmp_path_factory):
    """A gateway for two models, of which only `a` has an engine. Requests time out after 3 s."""
    second = shutil.copytree(tiny, tmp_path_factory.mktemp("second") / "model")
    checkpoints.edit_json(second / "config.json", rms_norm_eps=1e-3)
    with Deployment(broker, f"a={tiny}", "--max-request-time=3", core="fake") as deployment:
        gateway = deployment.gateway(f"--model=b={second}", "--max-open-jobs=64")
        engine = deployment.engine("--served-model-name=a", "--max-num-seqs=8", model=tiny)
        yield SimpleNamespace(
            deployment=deployment,
            second=second,
            engine=engine,
            api=connect(gateway, 1),
            pipeline=Pipeline(deployment),
        )
        assert "Traceback" not in gateway.output + engine.output


async def test_jobs_outlast_the_time_limit_with_a_stopped_engine(fleet):
    waiting = names("stopped", 100)
    await fleet.pipeline.spread(waiting, model="a", max_tokens=30)
    await until(lambda: fleet.api.load()[0])
    with frozen(fleet.engine):
        await asyncio.sleep(4)
    await fleet.pipeline.answers(waiting)


async def test_a_job_that_runs_past_the_time_limit_goes_on_from_its_tokens(fleet):
    body = {"model": "a", "seed": 1, "ignore_eos": True, "return_token_ids": True}
    await fleet.pipeline.send(job("long", max_tokens=1500, stream=True, **body))
    interactive = fleet.api.post(prompt="the", max_tokens=1500, **body)
    assert interactive.status_code == 504
    *chunks, whole = await fleet.pipeline.records("long")
    assert len({dict(record.headers)["attempt"] for record in (*chunks, whole)}) == 1
    assert "".join(text(json.loads(each.value)) for each in chunks) == text(json.loads(whole.value))
    [choice] = json.loads(whole.value)["response"]["body"]["choices"]
    assert choice["token_ids"] == expected_tokens(choice["prompt_token_ids"], 1500, seed=1)


def expected_tokens(prompt, count, seed):
    return expected_output(prompt, Sampling(count, seed=seed), FakeCoreFactory.vocab)


async def test_jobs_for_a_model_with_no_engine_move_to_its_waiting_topic(fleet, tmp_path):
    pipeline = fleet.pipeline
    api = fleet.api
    waiting = names("b", 600)
    others = names("a", 600)
    await pipeline.spread(waiting, partitions=1, model="b")
    await pipeline.send(job("adapted", model="sql"), headers=[("mine", b"1")], partition=0)
    await pipeline.spread(others, partitions=1, model="a")
    await pipeline.answers(others)
    assert api.post(prompt="a", model="sql").status_code == 503
    assert scrape(f"{api.url}/metrics")["tailrace:jobs_waiting"] > 300

    [topic] = await kafka.topics(pipeline.broker, f"{pipeline.prefix}.waiting.b-")
    moved = await kafka.read(pipeline.broker, topic, 1)
    [(name, origin)] = moved[0].headers
    assert name == "tailrace-origin"
    assert json.loads(origin)["version"] == 1

    adapter = f"--lora-modules=sql={save_adapter(fleet.second, tmp_path)}"
    with fleet.deployment.engine("--served-model-name=b", adapter, model=fleet.second):
        await pipeline.answers(waiting)
        [record] = await pipeline.records("adapted")
        assert record.headers[0] == ("mine", b"1")
        assert text(finals([record])["adapted"])
        await pipeline.send(job("typo", model="sq"))
        assert (await pipeline.results("typo"))["typo"]["response"]["status_code"] == 404


async def test_no_flood_of_jobs_or_of_one_tenant_holds_up_a_call(broker, tiny):
    endless = {"max_tokens": 8000, "ignore_eos": True}
    with Deployment(broker, tiny, "--api-key", "flood", "calm", core="fake") as deployment:
        gateways = [deployment.gateway("--max-num-queued-reqs=4096") for _ in range(2)]
        deployment.engine("--max-num-seqs=8", "--read-ahead=64")
        apis = [connect(gateway, 1, key="calm") for gateway in gateways]

        async def assert_calls_are_served():
            for api in apis:
                answer = await asyncio.to_thread(api.ask, prompt="a", min_tokens=16)
                assert answer["usage"]["completion_tokens"] == 16

        await Pipeline(deployment).spread(names("wide", 300), prompt=["a"] * 64, **endless)
        await until(lambda: apis[0].load()[0] == 8)
        await assert_calls_are_served()

        flood = {"prompt": [str(i) for i in range(16)], "n": 128, "stream": True, **endless}
        with contextlib.ExitStack() as stack:
            for api in apis:
                address = f"{api.url}/v1/completions"
                headers = {"authorization": "Bearer flood"}
                call = httpx.stream("POST", address, json=flood, headers=headers, timeout=60)
                assert stack.enter_context(call).status_code == 200
            await assert_calls_are_served()
