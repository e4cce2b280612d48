"""Images through every door, with a real broker and a gateway that has no torch."""

import asyncio
import json
import os
import signal
from types import SimpleNamespace

import anthropic
import grpc
import openai
import pytest

from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support import jobs, kafka, pipelines, vision
from tests.support.api import Api, text_of
from tests.support.deployment import (
    REQUEST_PARTITIONS,
    SHORT_SESSION,
    Deployment,
    connect,
    status_of,
)
from tests.support.image_files import AS_PEOPLE_HAVE_THEM
from tests.support.processes import Service, wait_for
from tests.support.streams import Reader, client, undisturbed, until
from tests.support.vision import data_url, file_of, picture, question

IMAGE = picture(0)
TEXT = "What is this?"
GREEDY = {"max_tokens": 12, "temperature": 0}
# The tiny model's answers then have letters only, which every API passes on as they are.
LETTERS = {"structured_outputs": {"regex": "[a-z]{40}"}}


def pipeline_request(url):
    parts = [vision.image_part(url), {"type": "text", "text": TEXT}]
    body = {"messages": [{"role": "user", "content": parts}]} | GREEDY | LETTERS
    return {"type": "chat", "body": body}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("vision"), "qwen3.5")


@pytest.fixture(scope="module")
def fleet(broker, model, python_without_torch, tmp_path_factory):
    """One of its three engines has no tower."""
    folder = tmp_path_factory.mktemp("pipelines")
    with Deployment(broker, model, SHORT_SESSION, core="paced", delay=0.004) as deployment:
        prefix = deployment.prefix
        files = [
            pipelines.save(folder, "urls", prefix, request=pipeline_request("{{ value.photo }}")),
            pipelines.save(
                folder,
                "files",
                prefix,
                input={"format": "bytes"},
                request=pipeline_request("{{ value }}"),
            ),
        ]
        for name in "urls", "files":
            asyncio.run(kafka.create_topic(broker, f"{prefix}-{name}-in"))
        flags = "--grpc-port=0", *(f"--pipeline={file}" for file in files)
        gateway = deployment.gateway(*flags, python=python_without_torch)
        engines = [deployment.engine(), deployment.engine()]
        deployment.engine("--language-model-only")
        api = connect(gateway, 3)
        wait_for(
            lambda: sum(len(each["partitions"]) for each in api.engines()) == REQUEST_PARTITIONS
        )
        want = api.ask(messages=question(IMAGE), **GREEDY | LETTERS)
        yield SimpleNamespace(
            deployment=deployment,
            gateway=gateway,
            engines=engines,
            api=api,
            text=text_of(want["choices"][0]),
            prompt_tokens=want["usage"]["prompt_tokens"],
        )
        assert "Traceback" not in gateway.output


def test_chat_counts_the_image_and_finds_it_cached(fleet):
    api = fleet.api
    without = api.ask(messages=question(), **GREEDY)["usage"]["prompt_tokens"]
    assert fleet.prompt_tokens == without + 40 + 2
    counted = api.http.post("/tokenize", json={"messages": question(IMAGE)}).json()["count"]
    assert counted == fleet.prompt_tokens
    usage = api.ask(messages=question(IMAGE, text="And who made it?"), **GREEDY)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 32
    texts = [api.texts(messages=question(picture(n)), **GREEDY | LETTERS)[0] for n in range(8)]
    assert texts[0] == fleet.text
    assert len(set(texts)) == 8


def test_responses_keep_an_image_for_the_next_turn(fleet):
    responses = openai.OpenAI(base_url=f"{fleet.api.url}/v1", api_key="none").responses
    common = {"model": "", "max_output_tokens": 12, "temperature": 0, "extra_body": LETTERS}
    parts = [
        {"type": "input_image", "image_url": data_url(IMAGE), "detail": "auto"},
        {"type": "input_text", "text": TEXT},
    ]
    first = responses.create(input=[{"role": "user", "content": parts}], **common)
    assert (first.output_text, first.usage.input_tokens) == (fleet.text, fleet.prompt_tokens)

    messages = question(IMAGE)
    previous = first
    for text in "Why?", "How?":
        messages += [{"role": "assistant", "content": previous.output_text}, *question(text=text)]
        previous = responses.create(input=text, previous_response_id=previous.id, **common)
        assert [previous.output_text] == fleet.api.texts(messages=messages, **GREEDY | LETTERS)
        assert previous.usage.input_tokens_details.cached_tokens >= 48

    parts[0]["image_url"] = "data:,"
    with pytest.raises(openai.BadRequestError, match=r"input\.0\.content\.0: the image is not"):
        responses.create(input=[{"role": "user", "content": parts}], **common)


def test_messages(fleet):
    messages = anthropic.Anthropic(base_url=fleet.api.url, api_key="none").messages
    source = {"type": "base64", "media_type": "image/png", "data": data_url(IMAGE).split(",")[1]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": TEXT}]
    turns = {"model": "", "messages": [{"role": "user", "content": blocks}]}
    answer = messages.create(**turns, max_tokens=12, extra_body=LETTERS | GREEDY)
    assert answer.content[0].text == fleet.text
    assert messages.count_tokens(**turns).input_tokens == fleet.prompt_tokens


def test_grpc(fleet):
    with grpc.insecure_channel(fleet.gateway.says(r"gRPC +(\S+)")[1]) as channel:
        for part in {"image": file_of(IMAGE)}, {"image_url": data_url(IMAGE)}:
            chat = {"messages": [{"role": "user", "parts": [part, {"text": TEXT}]}]}
            request = pb.GenerateRequest(chat=chat, options=GREEDY | LETTERS)
            assert InferenceStub(channel).Generate(request).choices[0].text == fleet.text


async def test_jobs_and_pipelines(fleet, broker):
    queue = jobs.Pipeline(fleet.deployment)
    line = {"custom_id": "a", "url": "/v1/chat/completions"}
    await queue.send(json.dumps(line | {"body": pipeline_request(IMAGE)["body"]}).encode())
    result = (await queue.results("a"))["a"]
    assert text_of(result["response"]["body"]["choices"][0]) == fleet.text

    values = {"urls": json.dumps({"photo": data_url(IMAGE)}).encode(), "files": file_of(IMAGE)}
    for name, value in values.items():
        topic = f"{fleet.deployment.prefix}-{name}"
        async with kafka.producer(broker) as producer:
            await producer.send(f"{topic}-in", value)
        [record] = await kafka.read(broker, f"{topic}-out", bool)
        assert json.loads(record.value) == {"answer": fleet.text}


def test_files_as_people_have_them_give_their_clean_copies_answers(fleet):
    for name in "JPEG turned 6", "CMYK JPEG", "transparent GIF", "16-bit L", "photo":
        data, clean = AS_PEOPLE_HAVE_THEM[name]()
        copy = file_of(clean, "WEBP", lossless=True, method=0, quality=0)
        answers = [
            fleet.api.ask(messages=question(each), logprobs=True, **GREEDY)["choices"]
            for each in (data, copy)
        ]
        assert answers[0] == answers[1], name


def test_two_ranks_without_kafka_answer_a_batch_line(fleet, model, tmp_path):
    line = {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": pipeline_request(IMAGE)["body"],
    }
    (tmp_path / "in").write_text(json.dumps(line))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    with Service("run-batch", "--model", model, *files, "--tensor-parallel-size=2") as run:
        assert run.process.wait(180) == 0, run.output
    result = json.loads((tmp_path / "out").read_text())
    assert text_of(result["response"]["body"]["choices"][0]) == fleet.text


async def test_streams_with_images_survive_kill_9_and_then_the_last_tower_goes(fleet):
    api = Api(fleet.api.url)
    sampled = {"max_tokens": 350, "ignore_eos": True, "temperature": 1.2}
    bodies = [
        {"messages": question(picture(seed), picture(9, (30, 60))), "seed": seed} | sampled
        for seed in range(6)
    ]
    want = await undisturbed(api.url, bodies)
    readers = [Reader(body) for body in bodies]
    async with client() as http:
        reading = asyncio.gather(*(reader.start(http, api.url) for reader in readers))
        await until(lambda: reading.done() or all(len(each.chunks) > 20 for each in readers))
        await until(lambda: any(status_of(api, each)["running"] for each in fleet.engines))
        victim, survivor = sorted(fleet.engines, key=lambda each: -status_of(api, each)["running"])
        assert not any(reader.done for reader in readers)
        os.killpg(victim.process.pid, signal.SIGKILL)
        await reading
    assert [reader.outcome for reader in readers] == want

    await asyncio.to_thread(survivor.stop)
    await until(lambda: len(api.engines()) == 1)
    response = api.post(messages=question(IMAGE))
    assert response.status_code == 503
    assert "no engine that is up has the model's vision tower" in response.text
    assert api.ask(messages=question(), **GREEDY)
