"""Jobs from plain Kafka producers."""

import asyncio
import json
import os

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.support import kafka
from tests.support.deployment import SHORT_SESSION, Deployment, connect
from tests.support.jobs import Pipeline, finals, job, text
from tests.support.processes import Service
from tests.support.streams import until


@pytest.fixture(scope="module")
def deployed(broker, tiny):
    with Deployment(broker, tiny, core="fake", delay=0.002) as deployment:
        gateway = deployment.gateway()
        deployment.engine()
        yield Pipeline(deployment), connect(gateway, 1)
        assert "Traceback" not in gateway.output


@pytest.fixture
def pipeline(deployed):
    return deployed[0]


@pytest.fixture
def api(deployed):
    return deployed[1]


@pytest.mark.parametrize("codec", [None, "gzip", "lz4", "snappy", "zstd"])
async def test_a_result_equals_the_http_answer_and_keeps_the_headers(pipeline, api, codec):
    name = f"é-{codec}"
    body = {"prompt": "the sea " * 200, "seed": 5}
    await pipeline.send(job(name, **body), headers=[("mine", b"\xff")], compression_type=codec)
    [record] = await pipeline.records(name)
    assert text(json.loads(record.value)) == api.ask(**body)["choices"][0]["text"]
    assert record.headers[0] == ("mine", b"\xff")
    assert dict(record.headers)["tailrace-version"] == b"1"


async def test_a_streamed_job_gets_its_chunks_on_its_own_topic(pipeline):
    topic = f"{pipeline.prefix}.results.team"
    await kafka.create_topic(pipeline.broker, topic)
    await pipeline.send(job("chunks", stream=True), headers=[("reply-topic", topic.encode())])
    records = await pipeline.records("chunks", topic="results.team")
    *chunks, whole = records
    assert [int(dict(each.headers)["seq"]) for each in records] == list(range(len(records)))
    assert "".join(text(json.loads(c.value)) for c in chunks) == text(json.loads(whole.value))


async def test_invalid_jobs_get_error_results(pipeline):
    causes = {
        job("a", max_tokens=-1): (400, "max_tokens"),
        job("b", model="other"): (404, "does not exist"),
        job("c", "/v1/nothing"): (400, "url must be"),
        job("d", prompt="many words " * 5000): (400, "maximum context length"),
        job("e", stream=True, resumable=True): (400, "resumable"),
        b'{"custom_id": "f", "url": "/v1/completions", "body": []}': (400, "body must be"),
    }
    await pipeline.send(*causes)
    results = await pipeline.results(*"abcdef")
    for name, (status, cause) in zip("abcdef", causes.values(), strict=True):
        assert results[name]["response"]["status_code"] == status
        assert cause in results[name]["error"]["message"]


@pytest.mark.parametrize(
    ("value", "topic", "cause"),
    [
        (b"not json", None, "not valid JSON"),
        (b"", None, "empty"),
        (None, None, "empty"),
        (b"[1]", None, "JSON object"),
        (b'{"custom_id": 7}', None, "custom_id"),
        (b"x" * ((8 << 20) - 1024), None, "not valid JSON"),
        (job("x"), "{}.results.missing", "does not exist"),
        (job("x"), "{}.control", "forbidden"),
        (job("x"), "{}.results\nforged", "not a legal"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_job_that_cannot_be_answered_becomes_a_dead_letter(pipeline, value, topic, cause):
    marker = os.urandom(4).hex()
    headers = [("marker", marker.encode())]
    if topic:
        headers.append(("reply-topic", topic.format(pipeline.prefix).encode()))
    await pipeline.send(value, headers=headers, partition=0)
    await pipeline.send(job(marker, min_tokens=16), partition=0)
    letter = await pipeline.dead_letter(marker.encode())
    assert letter.value == (value or b"")
    assert cause in dict(letter.headers)["reason"].decode()
    assert text((await pipeline.results(marker))[marker])


async def test_a_result_that_its_topic_refuses_becomes_an_error(pipeline):
    topic = f"{pipeline.prefix}.results.small"
    await kafka.create_topic(pipeline.broker, topic, max_message_bytes=2000)
    line = job("big", n=64, ignore_eos=True)
    await pipeline.send(line, headers=[("reply-topic", topic.encode())])
    result = (await pipeline.results("big", topic="results.small"))["big"]
    assert result["response"]["status_code"] == 413


async def test_an_aborted_transaction_never_runs(pipeline):
    async with kafka.producer(pipeline.broker, transactional_id=pipeline.prefix) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(pipeline.jobs, job("aborted", max_tokens=1), partition=1)
        await producer.abort_transaction()
        # This job is longer, so the aborted one would end before it if it ran.
        kept = job("kept", max_tokens=100, ignore_eos=True)
        await producer.begin_transaction()
        await producer.send_and_wait(pipeline.jobs, kept, partition=1)
        await producer.commit_transaction()
    topic = f"{pipeline.prefix}.results"
    records = await kafka.read(pipeline.broker, topic, lambda found: "kept" in finals(found))
    assert "aborted" not in finals(records)


async def test_a_header_name_that_is_not_text_blocks_nothing(pipeline):
    invalid = [(kafka.InvalidHeaderName(), b"1")]
    headers = {"before": [], "invalid": invalid, "after": []}
    records = [(job(name, min_tokens=16), own) for name, own in headers.items()]
    await kafka.send_unchecked(pipeline.broker, pipeline.jobs, records, partition=2)
    answers = await pipeline.answers(["before", "invalid", "after"])
    assert all(answers.values())


def test_the_example_prints_its_three_answers(pipeline):
    with Service(pipeline.broker, pipeline.prefix, launcher=["examples/pipeline.py"]) as example:
        assert example.process.wait(60) == 0
        assert example.output.count("assistant") == 3


async def test_jobs_wait_for_an_engine_and_outlive_their_gateway_with_their_seeds(broker, tiny):
    with Deployment(broker, tiny, SHORT_SESSION, core="fake", delay=0.01) as fleet:
        pipeline = Pipeline(fleet)
        first = fleet.gateway()
        second = fleet.gateway()
        assert first.url != second.url
        names = [str(i) for i in range(16)]
        async with kafka.producer(broker) as producer:
            for i, name in enumerate(names):
                line = job(name, stream=True, max_tokens=150, ignore_eos=True)
                await producer.send_and_wait(pipeline.jobs, line, partition=i % 8)
        fleet.engine()
        results = f"{fleet.prefix}.results"
        await kafka.read(broker, results, lambda found: len({r.key for r in found}) == 16)
        first.process.kill()
        records = await pipeline.records(*names)
    attempts = {}
    for record in records:
        headers = dict(record.headers)
        if headers["final"] == b"false":
            key = record.key.decode(), headers["attempt"]
            attempts[key] = attempts.get(key, "") + text(json.loads(record.value))
    assert len(attempts) > len(names)
    wholes = {name: text(result) for name, result in finals(records).items()}
    assert all(wholes[name].startswith(begun) for (name, _), begun in attempts.items())
    assert len(set(wholes.values())) == len(names)


async def test_an_interactive_request_passes_a_backlog_of_10_000_jobs(broker, tiny):
    with Deployment(broker, tiny, core="fake", delay=0.01) as fleet:
        gateway = fleet.gateway()
        fleet.engine("--max-num-seqs=4", "--read-ahead=32")
        api = connect(gateway, 1)
        async with kafka.producer(broker) as producer:
            for i in range(10_000):
                line = job(str(i), max_tokens=8000, ignore_eos=True, priority=-100)
                await producer.send(f"{fleet.prefix}.jobs", line)
        await until(lambda: api.load()[:2] == (4, 28))
        answer = await asyncio.to_thread(api.ask, prompt="a", min_tokens=16)
        assert answer["usage"]["completion_tokens"] == 16
        assert sum(api.load()[:2]) <= 33
        # No job has ended, so the request cannot have waited for one.
        async with AIOKafkaConsumer(bootstrap_servers=broker) as consumer:
            partitions = [TopicPartition(f"{fleet.prefix}.results", i) for i in range(8)]
            assert not any((await consumer.end_offsets(partitions)).values())
