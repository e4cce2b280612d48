"""The gRPC door, beside the HTTP one of the same server."""

import asyncio
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from ops.kafka.cluster import free_ports
from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support.api import Api, text_of
from tests.support.deployment import launcher
from tests.support.processes import Service
from tests.support.rpcs import drain, failure
from tests.support.streams import until

Code = grpc.StatusCode
OPTIONS = {"seed": 2**40, "n": 2, "max_tokens": 40, "top_p": 0.9, "logit_bias": {7: 2.0}}
HELLO = [{"role": "user", "content": "to the sea"}]


def endless(**options):
    return pb.GenerateRequest(text="a", options={"max_tokens": 8000, "ignore_eos": True, **options})


@pytest.fixture(scope="module")
def server(tiny):
    with Service(
        "serve", tiny, "--port=0", "--grpc-port=0", launcher=launcher("paced", 0.002)
    ) as s:
        s.api, s.grpc = Api(s.url), s.says(r"gRPC +(\S+)")[1]
        yield s
        assert "Traceback" not in s.output


@pytest.fixture
async def stub(server):
    async with grpc.aio.insecure_channel(server.grpc) as channel:
        yield InferenceStub(channel)
    await until(lambda: server.api.load() == (0, 0, 0), 5)


def texts(responses):
    choices = [choice for response in responses for choice in response.choices]
    indexes = sorted({choice.index for choice in choices})
    assert sorted(choice.index for choice in choices if choice.finish_reason) == indexes
    return ["".join(c.text for c in choices if c.index == index) for index in indexes]


@pytest.mark.parametrize(
    ("source", "body"),
    [
        ({"text": "to the"}, {"prompt": "to the"}),
        ({"token_ids": {"ids": [5, 6]}}, {"prompt": [5, 6]}),
        (
            {"chat": {"messages": HELLO, "chat_template_kwargs": {"opening": 3}}},
            {"messages": HELLO, "chat_template_kwargs": {"opening": 3}},
        ),
    ],
)
async def test_unary_and_streamed_answers_equal_those_of_http(server, stub, source, body):
    want = server.api.ask(**body, **OPTIONS)
    request = pb.GenerateRequest(**source, options=OPTIONS)
    whole, streamed = await stub.Generate(request), await drain(stub.GenerateStream(request))
    assert texts([whole]) == texts(streamed) == [text_of(choice) for choice in want["choices"]]
    for usage in whole.usage, streamed[-1].usage:
        assert usage.prompt_tokens + usage.completion_tokens == want["usage"]["total_tokens"]


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({}, Code.INVALID_ARGUMENT, "set one of text"),
        ({"text": "a", "model": "é" * 9000}, Code.NOT_FOUND, "the model"),
        ({"text": "a", "options": {"top_p": -0.1}}, Code.INVALID_ARGUMENT, "top_p"),
        ({"text": "a", "options": {"max_tokens": 0}}, Code.INVALID_ARGUMENT, "max_tokens"),
        ({"token_ids": {"ids": [9999]}}, Code.INVALID_ARGUMENT, "9999"),
        ({"chat": {}}, Code.INVALID_ARGUMENT, "messages"),
    ],
)
async def test_status_codes(stub, fields, code, cause):
    request = pb.GenerateRequest(**fields)
    for call in stub.Generate(request), drain(stub.GenerateStream(request)):
        got, details = await failure(call)
        assert (got, cause in details) == (code, True)


async def test_a_deadline_and_a_cancel_free_the_engine(stub):
    assert (await failure(stub.Generate(endless(), timeout=0.3)))[0] == Code.DEADLINE_EXCEEDED
    call = stub.GenerateStream(endless())
    await call.read()
    call.cancel()


async def test_a_session_multiplexes_and_a_bad_or_cancelled_request_ends_alone(stub):
    good = pb.GenerateRequest(text="to the", options=OPTIONS)
    requests = [
        *(pb.SessionRequest(tag=f"good{i}", generate=good) for i in range(20)),
        pb.SessionRequest(tag="bad", generate={"text": ""}),
        pb.SessionRequest(tag="empty"),
        pb.SessionRequest(tag="long", generate=endless()),
        pb.SessionRequest(tag="long", generate=good),
        pb.SessionRequest(tag="long", cancel=True),
        pb.SessionRequest(tag="unknown", cancel=True),
    ]
    answers = await drain(stub.Session(iter(requests)))
    ends = sorted((each.tag, each.end.code) for each in answers if each.HasField("end"))
    assert [end for end in ends if end[1]] == [
        ("bad", Code.INVALID_ARGUMENT.value[0]),
        ("empty", Code.INVALID_ARGUMENT.value[0]),
        ("long", Code.CANCELLED.value[0]),
        ("long", Code.ALREADY_EXISTS.value[0]),
    ]
    assert len(ends) == 24
    want = texts([await stub.Generate(good)])
    for i in range(20):
        assert texts([each.response for each in answers if each.tag == f"good{i}"]) == want


async def test_a_session_that_is_dropped_frees_its_requests(stub):
    session = stub.Session()
    for tag in "abc":
        await session.write(pb.SessionRequest(tag=tag, generate=endless()))
    await session.read()
    session.cancel()


async def test_resume(stub):
    options = OPTIONS | {"max_tokens": 300, "ignore_eos": True}
    want = await stub.Generate(pb.GenerateRequest(text="to", options=options))
    call = stub.GenerateStream(pb.GenerateRequest(text="to", options=options | {"resumable": True}))
    first = [await call.read() for _ in range(10)]
    assert (await call.initial_metadata())["x-stream-id"] == first[0].stream_id
    call.cancel()
    await asyncio.sleep(0.1)
    resume = pb.ResumeRequest(stream_id=first[0].stream_id, last_event_id=first[-1].event_id)
    rest = await drain(stub.Resume(resume))
    in_session = await drain(stub.Session(iter([pb.SessionRequest(resume=resume)])))
    assert texts(first + rest) == texts(first + [e.response for e in in_session]) == texts([want])
    assert rest[-1].usage == want.usage
    assert (await failure(drain(stub.Resume(pb.ResumeRequest(stream_id="x")))))[0] == Code.NOT_FOUND


async def test_cancel_by_stream_id(stub):
    call = stub.GenerateStream(endless(resumable=True))
    messages = aiter(call)
    await stub.Cancel(pb.CancelRequest(stream_id=(await anext(messages)).stream_id))
    assert (await failure(drain(messages)))[0] == Code.CANCELLED


def test_health_reflection_and_models(server, tiny):
    with grpc.insecure_channel(server.grpc) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert check.status == check.SERVING
        described = ProtoReflectionDescriptorDatabase(channel)
        assert "tailrace.v1.Inference" in described.get_services()
        assert described.FindFileContainingSymbol("tailrace.v1.Inference").service
        [model] = InferenceStub(channel).ListModels(pb.ListModelsRequest()).models
        assert (model.name, model.max_model_len) == (str(tiny), 8192)


async def test_a_gateway_with_no_broker_is_unavailable(tiny):
    nothing = f"127.0.0.1:{free_ports(1)[0]}"
    with Service("gateway", "--model", tiny, "--port=0", "--grpc-port=0", "--kafka", nothing) as s:
        async with grpc.aio.insecure_channel(s.says(r"gRPC +(\S+)")[1]) as channel:
            code, details = await failure(InferenceStub(channel).Generate(endless()))
            check = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert (code, nothing in details, check.status) == (
            Code.UNAVAILABLE,
            True,
            check.NOT_SERVING,
        )


@pytest.mark.parametrize("name", ["sse", "resume", "grpc_session"])
def test_examples(server, name):
    address = server.grpc if "grpc" in name else server.url
    with Service(address, launcher=[f"examples/{name}.py"]) as example:
        assert example.process.wait(60) == 0, example.output
        assert re.search(r"\[(stop|length)\]", example.output)
