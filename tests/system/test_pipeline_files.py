"""Pipeline files on one server, with real models, a real broker and a real Schema Registry."""

import asyncio
import contextlib
import json
import os
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from prometheus_client.parser import text_string_to_metric_families

from ops.kafka.cluster import HOST, free_ports
from tailrace_gateway.pipelines.formats.registry import Registry
from tailrace_gateway.settings import RegistrySettings
from tailrace_shared.errors import StartupError
from tailrace_shared.v1.events_pb2 import Load, Position
from tests.support import kafka, pipelines
from tests.support.api import Api
from tests.support.deployment import launcher
from tests.support.processes import Service
from tests.support.streams import until

EXAMPLES = Path(__file__).parents[2] / "examples" / "pipelines"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TRACEPARENT = "traceparent", b"00-" + b"1" * 32 + b"-" + b"2" * 16 + b"-01"


def avro_record(name, **fields):
    members = [{"name": field, "type": kind} for field, kind in fields.items()]
    return json.dumps({"type": "record", "name": name, "fields": members})


INSTANT = {"type": "long", "logicalType": "timestamp-millis"}
MOOD = {"type": "enum", "name": "Mood", "symbols": ["CALM", "ANGRY"]}
AVRO_IN = avro_record("Ticket", id="long", text="string", at=INSTANT)
AVRO_OUT = avro_record("Rated", id="long", at=INSTANT, mood=MOOD, source="string")
JSON_IN = json.dumps({"title": "Ticket", "properties": {"text": {"type": "string"}}})
JSON_OUT = json.dumps(
    {"title": "Rated", "properties": {"stars": {"enum": [1, 2, 3]}}, "required": ["stars"]}
)
# The numbers of its fields are those of Position, with which the test reads it.
PROTOBUF_OUT = """syntax = "proto3";
message Unused {}
message Place { string topic = 1; int32 partition = 2; int64 offset = 3; }"""


def ask(text, **body):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 40} | body
    return {"type": "chat", "model": "chat", "body": body}


PIPELINES = {
    "plain": {
        "input": {"filter": "value.id != 3"},
        "request": ask("{{ value.text }} ({{ headers.lang }})", max_tokens=6, seed=1),
        "output": {"keep": ["id"], "fields": {"tokens": "{{ response.usage.total_tokens }}"}},
    },
    "lenient": {
        "input": {"format": "text", "start": "latest"},
        "request": {"type": "completion", "model": "chat", "body": {"prompt": "{{ value }}"}},
        "output": {"format": "text"},
        "failures": {"action": "skip"},
    },
    "rerank": {
        "request": {
            "type": "rerank",
            "model": "reranker",
            "body": {"query": "{{ value.query }}", "documents": "{{ value.texts }}", "top_n": 1},
        },
        "output": {"answer": False, "fields": {"best": "{{ answer[0].index }}"}},
    },
    "avro": {
        "input": {"format": "avro", "key_format": "avro"},
        "request": ask("{{ value.text }}"),
        "output": {"format": "avro", "keep": ["id", "at"], "fields": {"source": "{{ key }}"}},
    },
    "schema": {
        "input": {"format": "json-schema"},
        "request": ask("{{ value.text }}"),
        "output": {"format": "json-schema"},
    },
    "protobuf": {
        "input": {"format": "protobuf"},
        "request": ask("Name a river.", max_tokens=4),
        "output": {
            "format": "protobuf",
            "message": "Place",
            "answer": "topic",
            "fields": {"offset": "{{ value.running + value.waiting }}"},
        },
    },
}


@pytest.fixture(scope="module")
def shop(broker, smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    prefix = f"t{os.urandom(4).hex()}"
    files = [pipelines.save(folder, name, prefix, **spec) for name, spec in PIPELINES.items()]
    # The examples name no model, since each is documented on a server with only one.
    for name, model in ("classify-tickets", "chat"), ("embed-documents", "embedder"):
        text = (EXAMPLES / f"{name}.yaml").read_text().replace("topic: ", f"topic: {prefix}-")
        files.append(folder / f"{name}.yaml")
        files[-1].write_text(text.replace("request:\n", f"request:\n  model: {model}\n"))
    for name in PIPELINES:
        asyncio.run(kafka.create_topic(broker, f"{prefix}-{name}-in"))
    asyncio.run(kafka.send(broker, f"{prefix}-lenient-in", b"before the start"))
    [port] = free_ports(1)
    with contextlib.ExitStack() as exits:
        url = exits.enter_context(pipelines.registry(folder, port))
        client = SchemaRegistryClient({"url": url})
        for name, schema in {
            "avro": Schema(AVRO_OUT, "AVRO"),
            "schema": Schema(JSON_OUT, "JSON"),
            "protobuf": Schema(PROTOBUF_OUT, "PROTOBUF"),
        }.items():
            client.register_schema(f"{prefix}-{name}-out-value", schema)
        flags = f"--kafka={broker}", f"--topic-prefix={prefix}", f"--schema-registry-url={url}"
        server = Service(
            "serve",
            f"chat={smol}",
            f"embedder={EMBEDDER}",
            f"reranker={RERANKER}",
            "--port=0",
            "--max-reply-topics=1",
            "--request-partitions=1",
            "--exactly-once",
            *flags,
            *(f"--pipeline={each}" for each in files),
        )
        exits.enter_context(server)
        yield SimpleNamespace(
            broker=broker,
            prefix=prefix,
            api=Api(server.url),
            server=server,
            client=client,
            port=port,
            flags=flags,
        )
        assert "Traceback" not in server.output


async def through(shop, name, *records, count=1):
    await kafka.send(shop.broker, f"{shop.prefix}-{name}-in", *records)
    return await kafka.read(shop.broker, f"{shop.prefix}-{name}-out", count)


def context(shop, topic, field="value"):
    return SerializationContext(f"{shop.prefix}-{topic}", field)


def metrics(shop, name):
    families = text_string_to_metric_families(shop.api.http.get("/metrics").text)
    return {
        each.labels.get("outcome", each.name.removeprefix("tailrace:pipeline_")): each.value
        for family in families
        for each in family.samples
        if each.labels.get("pipeline") == name
    }


async def test_each_kind_of_record_goes_where_it_should(shop):
    headers = [("lang", b"en"), TRACEPARENT]
    values = [
        b'{"id": 1, "secret": "text"}',
        b"\xff secret",
        pipelines.row(2, text="secret " * 9000),
        pipelines.row(3),
        b"\xef\xbb\xbf" + pipelines.row(4),
        None,
    ]
    records = [{"key": b"k", "value": value, "headers": headers} for value in values]
    answered, tombstone = await through(shop, "plain", *records, count=2)
    same = shop.api.ask(**ask("4 to the sea (en)", max_tokens=6, seed=1)["body"], model="chat")
    assert json.loads(answered.value) == {
        "id": 4,
        "answer": same["choices"][0]["message"]["content"],
        "tokens": same["usage"]["total_tokens"],
    }
    assert (answered.key, tombstone.key, tombstone.value) == (b"k", b"k", None)
    assert list(answered.headers[:2]) == headers
    assert dict(answered.headers)["tailrace-source"] == f"{shop.prefix}-plain-in:0:4".encode()

    letters = await kafka.read(shop.broker, f"{shop.prefix}.dead-letters", 3)
    letters = [each for each in letters if ("pipeline", b"plain") in each.headers]
    assert [(each.key, each.value) for each in letters] == [(b"k", each) for each in values[:3]]
    causes = b"cannot be rendered", b"cannot be decoded as json", b"maximum context length"
    for letter, cause in zip(letters, causes, strict=True):
        assert cause in dict(letter.headers)["reason"]
    want = {"answered": 1, "tombstone": 1, "filtered": 1, "failed": 3, "lag": 0, "waiting": 0}
    await until(lambda: metrics(shop, "plain") == want)
    assert "secret" not in shop.server.output
    assert "pipeline-plain" in shop.server.output


async def test_a_pipeline_may_start_late_skip_failures_and_write_text(shop):
    topic = f"{shop.prefix}-lenient-in"
    while await kafka.lag(shop.broker, f"{shop.prefix}.pipeline.lenient", topic):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    [output] = await through(shop, "lenient", b"\xff", b"The river")
    assert dict(output.headers)["tailrace-source"].endswith(b":0:2")
    assert output.value.decode()
    await until(lambda: metrics(shop, "lenient")["failed"] == 1)


async def test_a_record_s_own_documents_are_ranked(shop):
    value = {"query": "What grinds grain?", "texts": ["Cats purr.", "A mill grinds grain."]}
    [output] = await through(shop, "rerank", json.dumps(value).encode())
    assert json.loads(output.value) == {"best": 1}


async def test_avro_from_and_to_confluent_s_own_code(shop):
    at = datetime(2026, 3, 1, 9, tzinfo=UTC)
    ticket = {"id": 2**60, "text": "It broke again!", "at": at}
    key = AvroSerializer(shop.client, '"string"')("shop-7", context(shop, "avro-in", "key"))
    value = AvroSerializer(shop.client, AVRO_IN)(ticket, context(shop, "avro-in"))
    faults = {
        b"{}": b"does not begin with the id",
        b"\0\0\0\x7f\x7f": b"the registry says",
        b"\0\xff\xff\xff\xff": b"does not begin with the id",
        b"\1 is how a GUID begins": b"the registry says",
        value[:-3]: b"cannot be decoded as avro",
    }
    records = [{"key": key, "value": each} for each in [*faults, value]]
    [output] = await through(shop, "avro", *records)
    rated = AvroDeserializer(shop.client)(output.value, context(shop, "avro-out"))
    assert rated.pop("mood") in MOOD["symbols"]
    assert rated == {"id": 2**60, "at": at, "source": "shop-7"}
    assert output.key == key
    letters = await kafka.read(
        shop.broker,
        f"{shop.prefix}.dead-letters",
        lambda got: faults.keys() <= {e.value for e in got},
    )
    reasons = {each.value: dict(each.headers)["reason"] for each in letters}
    assert all(cause in reasons[value] for value, cause in faults.items())


async def test_json_schema_from_and_to_confluent_s_own_code(shop):
    value = JSONSerializer(JSON_IN, shop.client)({"text": "Good."}, context(shop, "schema-in"))
    [output] = await through(shop, "schema", value)
    read = JSONDeserializer(None, schema_registry_client=shop.client)
    assert read(output.value, context(shop, "schema-out")) in [{"stars": n} for n in (1, 2, 3)]


async def test_protobuf_from_and_to_confluent_s_own_code(shop):
    value = ProtobufSerializer(Load, shop.client)(Load(running=7), context(shop, "protobuf-in"))
    [output] = await through(shop, "protobuf", value)
    place = ProtobufDeserializer(Position)(output.value, None)
    assert output.value[5:7] == b"\2\2"  # the second message of its file
    assert place.offset == 7
    assert place.topic


async def test_a_wrong_url_is_not_blamed_on_the_record(shop):
    record = SimpleNamespace(topic="a", value=b"\0\0\0\0\1", headers=())
    registry = Registry(RegistrySettings(f"http://{HOST}:{shop.port}/apis/wrong"), gives_up=True)
    with pytest.raises(StartupError, match="the Schema Registry failed"):
        await registry.decode("avro", record, "value")


async def test_a_registry_that_is_down_is_waited_for(shop):
    value = JSONSerializer(JSON_IN, shop.client)({"text": "a"}, context(shop, "schema-in"))
    record = SimpleNamespace(topic="a", value=value, headers=())
    [port] = free_ports(1)
    registry = Registry(RegistrySettings(f"http://{HOST}:{port}/apis/ccompat/v7"))
    decoding = asyncio.create_task(registry.decode("json-schema", record, "value"))
    await until(lambda: registry.problem)

    async def relay(reader, writer):
        async def copy(source, sink):
            with contextlib.closing(sink):
                while data := await source.read(1 << 16):
                    sink.write(data)

        far_reader, far_writer = await asyncio.open_connection(HOST, shop.port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(relay, HOST, port)):
        assert await decoding == {"text": "a"}
    assert registry.problem is None


def feed(shop, name, topic, output):
    topics = f"{shop.prefix}-{topic}", f"{shop.prefix}-{output}"
    arguments = shop.broker, EXAMPLES / f"{name}.jsonl", *topics, 3
    with Service(*arguments, launcher=[EXAMPLES / "feed.py"]) as example:
        assert example.process.wait(90) == 0
        assert example.output.count('{"id"') == 3
    records = asyncio.run(kafka.read(shop.broker, topics[1], 3))
    return {each.key.decode(): json.loads(each.value) for each in records}


def test_the_example_that_classifies_tickets(shop):
    tickets = feed(shop, "tickets", "tickets", "tickets.classified")
    assert tickets.keys() == {"1", "2", "4"}
    assert list(tickets["1"]) == ["id", "status", "subject", "body", "category", "urgent"]
    assert tickets["1"]["category"] in ("billing", "bug", "account", "other")


def test_the_example_that_embeds_documents(shop):
    quern = feed(shop, "documents", "documents", "documents.embedded")["quern"]
    text = "Quern\n\nA pair of stones for grinding grain by hand."
    same = shop.api.http.post("/v1/embeddings", json={"model": "embedder", "input": text}).json()
    assert quern["embedding"] == pytest.approx(same["data"][0]["embedding"], abs=1e-5)
    assert quern["tokens"] == same["usage"]["prompt_tokens"]


async def test_check_shows_real_records_and_leaves_no_trace(broker, tiny, prefix, tmp_path):
    path = pipelines.save(tmp_path, "try", prefix, output={"keep": ["id"]})
    await kafka.create_topic(broker, f"{prefix}-try-in")
    await kafka.send(broker, f"{prefix}-try-in", *map(pipelines.row, range(5)), b"{")
    arguments = "pipeline", "check", path, f"--kafka={broker}", f"--topic-prefix={prefix}"
    with Service(*arguments, f"--model={tiny}", launcher=launcher("fake", 0)) as check:
        assert await asyncio.to_thread(check.process.wait, 90) == 1
        shown = check.output
    assert '"prompt": "3 to the sea"' in shown
    assert 'Output   {"id": 4, "answer": ' in shown
    assert "Failure  the value cannot be decoded as json" in shown
    assert "1 of 3 records failed" in shown
    assert await kafka.topics(broker, prefix) == [f"{prefix}-try-in"]
    assert await kafka.lag(broker, f"{prefix}.pipeline.try", f"{prefix}-try-in") == 6
