"""Gateways and engines as separate services."""

import asyncio
import os
import shutil

import pytest

from tailrace_shared.v1 import events_pb2 as pb
from tests.support import checkpoints, kafka
from tests.support.api import Api
from tests.support.deployment import Deployment, connect, launcher
from tests.support.processes import Service
from tests.support.streams import Reader, client, undisturbed, until

FAKE_CORE = launcher("fake", 0)  # starts seconds sooner, where the model does not matter


@pytest.fixture(scope="module")
def fleet(broker, tiny, python_without_torch):
    """Two engines and two gateways: the deployment, and a client of each gateway."""
    with Deployment(broker, tiny) as deployment:
        gateways = [
            deployment.gateway("--gateway-id=one", python=python_without_torch),
            deployment.gateway("--gateway-id=two", "--reply-topics=shared"),
        ]
        engines = [deployment.engine(), deployment.engine()]
        yield deployment, [connect(gateway, 2) for gateway in gateways]
        assert not any("Traceback" in service.output for service in gateways + engines)


def command(*arguments, status=0):
    with Service(*arguments) as run:
        assert run.process.wait(120) == status, run.output
        return run.output.splitlines()


async def test_200_streams_through_two_gateways_and_two_engines_equal_embedded_ones(fleet, tiny):
    deployment, apis = fleet
    bodies = [
        {"prompt": f"{i} the water" * 3, "seed": i, "max_tokens": 64, "ignore_eos": True}
        for i in range(200)
    ]
    with Service("serve", tiny, "--port=0") as server:
        want = await undisturbed(server.url, bodies)
    readers = [Reader(body) for body in bodies]
    async with client() as http:
        await asyncio.gather(*(r.start(http, apis[i % 2].url) for i, r in enumerate(readers)))
    assert [reader.outcome for reader in readers] == want
    topic = await requests_topic(deployment)
    used = {record.partition for record in await kafka.read(deployment.broker, topic, 200)}
    busy = [engine for engine in apis[0].engines() if used & set(engine["partitions"])]
    assert len(busy) == 2


async def requests_topic(deployment):
    async with kafka.admin(deployment.broker) as admin:
        [topic] = [t for t in await admin.list_topics() if f"{deployment.prefix}.requests." in t]
    return topic


async def test_a_shared_system_prompt_hits_the_cache_from_either_gateway(fleet):
    _, apis = fleet
    await until(lambda: all(api.load() == (0, 0, 0) for api in apis))
    for system in range(4):
        opening = {"role": "system", "content": f"{system}: " + "carry the water; " * 20}
        hits = [
            apis[i % 2].ask(messages=[opening, {"role": "user", "content": str(i)}], max_tokens=1)
            for i in range(4)
        ]
        cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in hits]
        assert cached[0] == 0
        assert min(cached[1:]) >= hits[0]["usage"]["prompt_tokens"] - 32


async def test_malformed_requests_become_dead_letters_and_block_nothing(fleet):
    deployment, apis = fleet
    topic = await requests_topic(deployment)
    elsewhere = pb.Request(version=1, id=bytes(16), reply=pb.Position(topic="payroll"))
    reasons = {
        b"\xff\xff garbage": "not a tailrace.v1.Request",
        b"": "empty",
        pb.Request(version=9).SerializeToString(): "format version 9",
        elsewhere.SerializeToString(): "reply topic must be",
    }
    async with kafka.producer(deployment.broker) as producer:
        for partition, value in enumerate(reasons):
            await producer.send_and_wait(topic, value, partition=partition)
    for letter in await kafka.read(deployment.broker, f"{deployment.prefix}.dead-letters", 4):
        assert reasons.pop(letter.value) in dict(letter.headers)["reason"].decode()
    for i in range(8):
        assert apis[0].ask(prompt=f"{i}", min_tokens=16)["usage"]["completion_tokens"] == 16


async def test_a_client_that_leaves_frees_its_engine(fleet):
    deployment, [api, _] = fleet
    async with client() as http:
        endless = Reader({"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "n": 16})
        await endless.start(http, api.url, limit=5)
    await asyncio.sleep(0.6)  # engines report their load twice a second
    await until(lambda: api.load() == (0, 0, 0))
    control = await kafka.read(
        deployment.broker,
        f"{deployment.prefix}.control",
        lambda records: any(record.partition == 1 for record in records),
    )
    cancels = [c for record in control for c in pb.Control.FromString(record.value).cancels]
    assert len(cancels) == 16


def test_one_gateway_fronts_two_models_of_which_one_has_no_engine(fleet, tiny, tmp_path):
    deployment, _ = fleet
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    checkpoints.edit_json(tmp_path / "config.json", rms_norm_eps=1e-3)
    with deployment.gateway("--model", f"other={tmp_path}") as gateway:
        api = connect(gateway, 2)
        assert api.ask(prompt="a", model=str(tiny))["model"] == str(tiny)
        assert api.post(prompt="a").json()["error"]["param"] == "model"
        error = api.post(prompt="a", model="other").json()["error"]
        assert error["code"] == 503
        assert "no engine is serving other-" in error["message"]
        assert api.http.get("/health").json()["status"] == "degraded"
        flags = "--served-model-name=other", "--max-model-len=99", *deployment.flags
        with Service("engine", tmp_path, *flags, launcher=FAKE_CORE):
            connect(gateway, 3)
            limits = [each["max_model_len"] for each in api.http.get("/v1/models").json()["data"]]
            assert limits == [8192, 99]
            assert api.ask(prompt="a", model="other")["model"] == "other"


def test_topics_are_created_listed_and_pruned(fleet, tiny):
    deployment, _ = fleet
    flags = deployment.flags
    prefix = deployment.prefix
    gone = [f"{prefix}.replies.gone.{lease}" for lease in ("shared", 0, 1)]
    create = "topics", "create", "--model", tiny, "--gateway-id=gone", "--max-reply-topics=2"
    waiting, *created = command(*create, *flags)
    assert waiting.startswith(f"{prefix}.waiting.")
    assert created == gone
    assert f"{gone[0]}\tpartitions=4\treplicas=1" in command("topics", "list", *flags)
    assert command("topics", "prune", "--dry-run", *flags) == sorted(gone)
    assert command("topics", "prune", *flags) == sorted(gone)
    left = command("topics", "list", *flags)
    assert all(line.startswith(prefix) and ".gone." not in line for line in left)
    assert any(".replies.one.0" in line for line in left)


def test_serve_runs_one_of_each_with_flags_from_the_environment(broker, tiny, prefix):
    env = os.environ | {"TAILRACE_KAFKA": broker, "TAILRACE_TOPIC_PREFIX": prefix}
    flags = "--port=0", "--max-reply-topics=2"
    with Service("serve", tiny, *flags, env=env, launcher=FAKE_CORE) as server:
        api = Api(server.url)
        assert api.texts(prompt="a", seed=1)
        assert len(api.engines()[0]["partitions"]) == 16
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["engine", "x"], "--kafka HOST:PORT"),
        (["topics", "list", "--kafka=nowhere"], "takes HOST:PORT"),
        (["topics", "list", "--kafka=a:1", "--topic-prefix=a.b"], "--topic-prefix must"),
    ],
)
def test_a_bad_kafka_flag_gets_one_line_with_the_cause(arguments, cause):
    [line] = command(*arguments, status=1)
    assert cause in line
