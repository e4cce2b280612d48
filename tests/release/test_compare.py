"""The comparison itself: additions pass, and whatever would break a program is named."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
import typer
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from pydantic import create_model

from tests.release import builds, inspector, samples, surface
from tests.release.compare import breaks, differences


def check(released, now, complaint):
    found = breaks(released, now)
    if complaint:
        assert any(complaint in line for line in found), found
    else:
        assert found == []


def function(signature):
    names = {"Sequence": Sequence}
    exec(f"def generate{signature}: ...", names)
    return inspector.describe_function(names["generate"])


@pytest.mark.parametrize(
    ("signature", "complaint"),
    [
        ("(text: str | Sequence[str], n: int = 1, m=2, *, k=3) -> str", None),
        ("(text: str | Sequence[str | int] | None, n: int = 1) -> str", None),
        ("(text: str | Sequence[str] = '', n: int = 1, **more) -> str", None),
        ("(text: str | Sequence[str]) -> str", "n is gone"),
        ("(text: str | Sequence[str], count: int = 1) -> str", "n is gone"),
        ("(text: str, n: int = 1) -> str", "text > takes has lost Sequence[str]"),
        ("(text: str | Sequence[str], n: int = 2) -> str", "n > default was '1', and is '2'"),
        ("(text: str | Sequence[str], n: int) -> str", "now requires n"),
        ("(text: str | Sequence[str], n: int = 1, *, k) -> str", "now requires k"),
        ("(text: str | Sequence[str], *, n: int = 1) -> str", "n > position is gone"),
        ("(text: str | Sequence[str], m=2, n: int = 1) -> str", "n > position was 1"),
        ("(text: str | Sequence[str], /, n: int = 1) -> str", "text > by keyword is gone"),
        ("(text: str | Sequence[str], n: int = 1) -> str | None", "(returns) was 'str'"),
    ],
)
def test_signatures(signature, complaint):
    check(
        function("(text: str | Sequence[str], n: int = 1) -> str"), function(signature), complaint
    )


def test_classes():
    @dataclass
    class Released:
        text: str

        def close(self): ...

    @dataclass
    class Grown(Released):
        reasoning: str = ""

        def reset(self): ...

    released = inspector.describe_class(Released)
    grown = inspector.describe_class(Grown)
    assert breaks(released, grown) == []
    assert set(breaks(grown, released)) == {
        "() > reasoning is gone",
        "reset() is gone",
        "fields has lost reasoning",
    }


def command(names=("--dtype",), kind=Literal["auto", "half"], default="auto", variable="DTYPE"):
    def serve(): ...

    annotation = Annotated[kind, typer.Option(*names, envvar=variable)]
    option = inspect.Parameter(
        "dtype", inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
    serve.__signature__ = inspect.Signature([option])
    serve.__annotations__ = {"dtype": annotation}
    app = typer.Typer(add_completion=False)
    app.command()(serve)
    return inspector.describe_command(typer.main.get_command(app))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"names": ["--dtype", "-d"], "variable": ["DTYPE", "TYPE"]}, None),
        ({"kind": Literal["auto", "half", "fp8"]}, None),
        ({"names": ["--type"]}, "--dtype is gone"),
        ({"kind": Literal["auto"]}, "has lost 'half'"),
        ({"default": "half"}, "--dtype > default was"),
        ({"default": inspect.Parameter.empty}, "now requires --dtype"),
        ({"variable": "TYPE"}, "variables has lost DTYPE"),
    ],
)
def test_flags(change, complaint):
    check(command(), command(**change), complaint)


def named(members, name):
    return next(member for member in members if member.name == name)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"number": 99}, "Position > offset > number was 3, and is 99"),
        ({"name": "place"}, "Position > offset is gone"),
        ({"type": "TYPE_SINT64"}, "was 'TYPE_UINT64', and is 'TYPE_SINT64'"),
        ({"label": "LABEL_REPEATED"}, "is 'repeated TYPE_UINT64'"),
        ({"proto3_optional": True}, "is 'optional TYPE_UINT64'"),
    ],
)
def test_proto_fields(changes, complaint):
    file = inspector.proto_of("tailrace_shared.v1.events_pb2")
    released = inspector.describe_proto(file)
    field = named(named(file.message_type, "Position").field, "offset")
    field.MergeFrom(type(field)(**changes))
    check(released, inspector.describe_proto(file), complaint)


def test_proto_additions_enums_and_methods():
    file = inspector.proto_of("tailrace_shared.v1.inference_pb2")
    released = inspector.describe_proto(file)
    file.message_type[0].field.add(name="image", number=999, type="TYPE_BYTES")
    file.service[0].method.add(name="Transcribe")
    check(released, inspector.describe_proto(file), None)
    named(file.service[0].method, "Generate").server_streaming = True
    check(released, inspector.describe_proto(file), "Generate > returns a stream was False")

    file = inspector.proto_of("tailrace_shared.v1.events_pb2")
    released = inspector.describe_proto(file)
    named(file.enum_type, "FinishReason").value[1].number = 9
    check(released, inspector.describe_proto(file), "FINISH_REASON_STOP was 1, and is 9")


def body(**fields):
    schema = create_model("Body", **{"n": (int | None, 1)} | fields).model_json_schema()
    return surface.describe_schema(schema, schema)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"n": (int | str | None, 1), "image": (str, "")}, None),
        ({"n": (int, 1)}, "n > null is gone"),
        ({"n": (int | None, 2)}, "n > default was '1'"),
        ({"image": (str, ...)}, "now requires image"),
    ],
)
def test_request_bodies(fields, complaint):
    check(body(), body(**fields), complaint)


def metric(kind=Histogram, name="wait", labels=("model_name",), **options):
    registry = CollectorRegistry()
    kind(name, "", labels, registry=registry, **options).labels(*labels)
    return surface.describe_metrics(generate_latest(registry).decode())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"labels": ("model_name", "door"), "buckets": [1, 2, 3]}, None),
        ({"name": "delay"}, "wait is gone"),
        ({"labels": ("model",)}, "wait > labels has lost model_name"),
        ({"buckets": [1]}, "wait > buckets has lost 2.0"),
        ({"kind": Gauge}, "wait > type was 'histogram', and is 'gauge'"),
        ({"kind": Counter}, "wait > type was 'histogram', and is 'counter'"),
    ],
)
def test_metrics(change, complaint):
    check(metric(buckets=[1, 2]), metric(**change), complaint)


@pytest.mark.parametrize("release", builds.RELEASES)
def test_a_loss_is_named_by_its_place_in_the_recorded_surface(release):
    released = samples.load(builds.RECORDED / release, "surface.json")
    now = copy.deepcopy(released)
    del now["gateway"]["routes"]["POST /tokenize"]
    assert breaks(released, now) == ["gateway > routes > POST /tokenize is gone"]


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ({"id": "b", "fingerprint": "f", "logprob": -1.0001}, 0),
        ({"id": None}, 1),
        ({"logprob": -1.1}, 1),
        ({"ids": [1, 2, 3]}, 1),
        ({"ids": [2, 1]}, 2),
        ({"ids": [True, 2]}, 1),
    ],
)
def test_stored_documents(change, count):
    released = {"id": "a", "logprob": -1.0, "ids": [1, 2]}
    assert len(differences(released, released | change, varying=["id"])) == count
    assert differences(released, {"id": "a", "ids": [1, 2]}) == ["logprob is gone"]
