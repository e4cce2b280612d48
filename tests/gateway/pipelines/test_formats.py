"""Whatever the model may write under a registry's schema can be encoded, and read back."""

import asyncio
import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tailrace_engine.structured.grammars import GrammarCompiler
from tailrace_gateway.pipelines.definition.files import PipelineFile
from tailrace_gateway.pipelines.definition.source import FieldError
from tailrace_gateway.pipelines.formats.avro import AvroCodec
from tailrace_gateway.pipelines.formats.codec import SchemaText
from tailrace_gateway.pipelines.formats.json_schema import JsonSchemaCodec
from tailrace_gateway.pipelines.formats.plain import dump_json
from tailrace_gateway.pipelines.formats.protobuf import ProtobufCodec
from tailrace_shared.bus.kafka.names import TopicNames
from tests.support import pipelines
from tests.support.checkpoints import find
from tests.support.families import VOCAB
from tests.support.frontends import build_grammar, openai_request


def avro_record(name, **fields):
    members = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "mill", "fields": members}


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


def avro(**fields):
    stone = json.dumps(avro_record("Stone", weight="float", next=["null", "Stone"]))
    return AvroCodec(SchemaText(json.dumps(avro_record("Row", **fields)), {"mill.Stone": stone}))


def every_avro_type():
    return avro(
        count="int",
        total="long",
        flag="boolean",
        raw="bytes",
        note=["null", "string"],
        grade={"type": "enum", "name": "Grade", "symbols": ["FINE", "COARSE"]},
        tag={"type": "fixed", "name": "Tag", "size": 5},
        stones={"type": "array", "items": "Stone"},
        prices={"type": "map", "values": logical("bytes", "decimal", precision=5, scale=2)},
        day=logical("int", "date"),
        hour=logical("int", "time-millis"),
        at=["null", logical("long", "timestamp-micros")],
        id=logical("string", "uuid"),
    )


def every_protobuf_type():
    text = """syntax = "proto3"; package mill;
        import "stone.proto";
        import "google/protobuf/timestamp.proto";
        import "google/protobuf/wrappers.proto";
        import "google/type/date.proto";
        message Row {
          enum Grade { FINE = 0; COARSE = 1; }
          uint32 count = 1; int64 total = 2; bytes raw = 3; Grade grade = 4;
          repeated Stone stones = 5; map<int32, float> prices = 6;
          oneof owner { string miller = 7; bool is_free = 8; }
          google.protobuf.Timestamp at = 9; google.protobuf.Int32Value age = 10;
          optional string note = 11; google.type.Date day = 12;
        }"""
    stone = 'syntax = "proto3"; package mill; message Stone { double weight = 1; Stone next = 2; }'
    return ProtobufCodec(SchemaText(text, {"stone.proto": stone}))


def json_schema_with_references():
    stone = {"$ref": "#/definitions/weight", "definitions": {"weight": {"enum": [1, 2]}}}
    properties = {"stone": {"$ref": "stone.json"}, "flag": {"type": "boolean", "connect.index": 0}}
    root = {"type": "object", "properties": properties, "required": ["stone"]}
    root["additionalProperties"] = False
    return JsonSchemaCodec(SchemaText(json.dumps(root), {"stone.json": json.dumps(stone)}))


@pytest.fixture(scope="module")
def answers(tiny):
    """Random texts that a schema's grammar allows."""
    compile_grammar = GrammarCompiler(find(tiny), VOCAB)
    tokenizer = find(tiny).load_tokenizer()
    closers = set(tokenizer.encode('"}],n'))

    def answers(schema, count):
        asked = {"json": schema, "disable_any_whitespace": True}
        request = openai_request(prompt="a", structured_outputs=asked)
        grammar = asyncio.run(build_grammar(request.options, None))
        rng = random.Random(0)
        for _ in range(count):
            matcher = compile_grammar(grammar)
            tokens = []
            while not matcher.allowed()[1]:
                mask = matcher.allowed()[0]
                allowed = [token for token in range(2, VOCAB) if mask >> token & 1]
                closing = [token for token in allowed if token in closers]
                tokens.append(rng.choice(closing if closing and rng.random() < 0.25 else allowed))
                matcher.consume(tokens[-1], may_be_slow=True)
            yield json.loads(tokenizer.decode(tokens))

    return answers


@pytest.mark.parametrize(
    "make", [every_avro_type, every_protobuf_type, json_schema_with_references]
)
def test_every_answer_can_be_encoded_and_survives_a_round_trip(answers, make):
    codec = make()
    encoder = codec.encoder(None)
    for answer in answers(encoder.constraint(), 30):
        decoded = codec.decode(encoder.encode(answer), encoder.message_indexes)
        assert decoded.keys() == answer.keys()
        assert all(decoded.get(name) == answer.get(name) for name in ("total", "grade", "note"))
        again = encoder.encode(json.loads(dump_json(decoded)))
        assert codec.decode(again, encoder.message_indexes) == decoded


def test_avro_reads_json_s_strings_as_times_and_decimals():
    price = logical("bytes", "decimal", precision=5, scale=2)
    codec = avro(at=logical("long", "timestamp-millis"), price=["null", price])
    payload = codec.encode({"at": "2026-03-01T10:00:00+01:00", "price": "12.50"})
    want = {"at": datetime(2026, 3, 1, 9, tzinfo=UTC), "price": Decimal("12.50")}
    assert codec.decode(payload, None) == want


@pytest.mark.parametrize("value", [{"flag": "no"}, {"flag": True, "more": 1}, {}])
def test_avro_refuses_a_value_that_it_would_change(value):
    with pytest.raises(Exception, match=r"flag|more"):
        avro(flag="boolean").encode(value)


def shape_for(tmp_path, codec, **output):
    path = pipelines.save(tmp_path, "p", output={"format": "avro", **output})
    shape = PipelineFile(path, TopicNames("tailrace")).shape
    shape.fit_to(codec)
    return shape


def test_the_model_writes_only_what_the_file_does_not_supply(tmp_path):
    codec = avro(id="long", source="string", summary=["null", "string"])
    supplied = {"keep": ["id"], "fields": {"source": "{{ key }}"}}
    assert list(shape_for(tmp_path, codec, **supplied).answer_schema["properties"]) == ["summary"]
    assert shape_for(tmp_path, codec, **supplied, answer="summary").answer_schema is None
    in_a_number = shape_for(tmp_path, codec, keep=["source"], answer="id")
    assert in_a_number.answer_schema["type"] == "integer"


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"keep": ["idd"]}, "has no field idd"),
        ({"answer": "summary"}, "nothing fills the schema's field id"),
        ({"keep": ["id", "summary"]}, "leaves no field for the answer"),
        ({"keep": ["id"], "fields": {"summary": "a"}, "answer": "reply"}, "has no field reply"),
    ],
)
def test_a_shape_that_does_not_fit_the_schema_is_refused(tmp_path, output, message):
    with pytest.raises(FieldError, match=message):
        shape_for(tmp_path, avro(id="long", summary="string"), **output)
