"""Limits on memory and on stalled clients, on a real server with small limits."""

import asyncio
import contextlib
import http.client
import json
import re
import socket
import time

import grpc
import pytest

from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support.api import Api
from tests.support.deployment import launcher
from tests.support.processes import Service, wait_for
from tests.support.rpcs import drain, failure
from tests.support.streams import until

Code = grpc.StatusCode
MIB = 1 << 20
LIMITS = (
    "--max-response-bytes=1M --max-tokenize-bytes=200k --max-json-objects=1000 "
    "--max-buffered-bytes=16M --max-resume-bytes=200k --max-header-bytes=4K "
    "--max-connections=40 --client-timeout=1"
)
# It would take many minutes to end by itself.
ENDLESS = {"n": 128, "max_tokens": 8000, "ignore_eos": True}
SCORED = {"n": 128, "prompt_logprobs": 20, "max_tokens": 1}
POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
LIVE = b"GET /health/live HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture(scope="module")
def server(tiny):
    flags = "--port=0", "--grpc-port=0", *LIMITS.split()
    with Service("serve", tiny, *flags, launcher=launcher("fake", 0.001)) as made:
        made.api = Api(made.url)
        made.grpc = made.says(r"gRPC +(\S+)")[1]
        yield made
        assert "Traceback" not in made.output


@pytest.fixture(autouse=True)
def nothing_stays_held(server):
    yield
    wait_for(lambda: metric(server, "buffered_bytes") == metric(server, "open_streams") == 0, 20)


@pytest.fixture
async def channel(server):
    # A small window, so that a client that does not read is soon noticed.
    async with grpc.aio.insecure_channel(server.grpc, [("grpc.http2.bdp_probe", 0)]) as made:
        yield made


def metric(server, name):
    text = server.api.http.get("/metrics").text
    return float(re.search(rf"^tailrace:{name} (\S+)", text, re.MULTILINE)[1])


def connect(address, sent=b""):
    host, port = address.removeprefix("http://").split(":")
    connection = socket.create_connection((host, int(port)), timeout=20)
    connection.sendall(sent)
    return connection


def head(length):
    return POST + b"Content-Length: %d\r\n\r\n" % length


def answer_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read().decode()


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(MIB):
            received += piece
    return received


@pytest.mark.parametrize(
    ("path", "body", "flag"),
    [
        ("/v1/completions", {"prompt": [5] * 8000, **SCORED}, "--max-response-bytes"),
        ("/v1/completions", {"prompt": [5] * 8000, **SCORED, "stream": True}, "--max-response"),
        ("/v1/completions", {"prompt": "a", **ENDLESS}, "--max-response-bytes"),
        ("/v1/completions", {"prompt": "a", "unknown": [[]] * 1000}, "--max-json-objects"),
        ("/v1/completions", {"prompt": [5] * 300_000}, "--max-buffered-bytes"),
        ("/tokenize", {"prompt": "é" * 100_001}, "--max-tokenize-bytes"),
        ("/tokenize", {"messages": [{"role": "a" * 200_000}]}, "--max-tokenize-bytes"),
        ("/detokenize", {"tokens": [1] * 30_000}, "--max-tokenize-bytes"),  # each is <start>
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_too_large_gets_413_and_the_flags_name(server, path, body, flag):
    response = server.api.http.post(path, json=body)
    assert (response.status_code, flag in response.json()["error"]["message"]) == (413, True)


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"token_ids": {"ids": [5] * 8000}, "options": SCORED}, "--max-response-bytes"),
        ({"token_ids": {"ids": [5] * 300_000}}, "--max-buffered-bytes"),
        ({"chat": {"tools": [{"parameters": str([[]] * 30_000)}]}}, "--max-buffered-bytes"),
        ({"chat": {"messages": [{}] * 1000}}, "--max-json-objects"),
        ({"chat": {"chat_template_kwargs": {"a": [None] * 1000}}}, "--max-json-objects"),
    ],
    ids=lambda value: str(value)[-24:],
)
async def test_grpc_refuses_the_same(channel, fields, flag):
    stub = InferenceStub(channel)
    request = pb.GenerateRequest(**fields)
    for call in stub.Generate(request), drain(stub.GenerateStream(request)):
        code, details = await failure(call)
        assert (code, flag in details) == (Code.RESOURCE_EXHAUSTED, True)
    [answer] = await drain(stub.Session(iter([pb.SessionRequest(generate=request)])))
    assert (answer.end.code, flag in answer.end.message) == (Code.RESOURCE_EXHAUSTED.value[0], True)


def test_a_long_text_within_the_limit_comes_back_whole(server):
    text = "é the" * 33_000
    tokens = server.api.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert server.api.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


def test_large_bodies_are_refused_while_others_hold_the_memory_and_small_ones_are_not(server):
    large = {"prompt": "a", "unknown": "x" * 3 * (MIB // 2)}
    with connect(server.url, head(2 * MIB) + b" " * 3 * (MIB // 2)) as unfinished:

        def answer_while_it_is_held():
            unfinished.sendall(b" " * 20_000)
            return metric(server, "buffered_bytes") >= 6 * MIB and server.api.post(**large)

        refusal = wait_for(answer_while_it_is_held, 20)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert "--max-buffered-bytes" in refusal.text
        assert server.api.post(prompt="a").status_code == 200
    wait_for(lambda: not metric(server, "buffered_bytes"), 20)
    assert server.api.post(**large).status_code == 200


def test_clients_that_stall_are_cut_off(server):
    with contextlib.ExitStack() as stack:

        def stall(sent, address=server.url):
            return stack.enter_context(connect(address, sent))

        silent = [stall(b""), stall(b"", server.grpc), stall(LIVE + b"\r\n")]
        assert answer_on(silent[-1])[0] == 200
        silent[-1].sendall(b"\r\n")  # no request, but it stops uvicorn's keep-alive timer
        unfinished = [
            stall(b"PO"),
            stall(POST),
            stall(head(100) + b"{"),
            stall(POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n"),
        ]
        answered_early = stall(head(1 << 30))
        for connection in unfinished:
            status, text = answer_on(connection)
            assert (status, "--client-timeout" in text) == (408, True)
        for connection in *silent, *unfinished:
            assert b"HTTP/1.1" not in read_until_closed(connection)
        assert re.findall(rb"HTTP/1.1 (\d+)", read_until_closed(answered_early)) == [b"413"]


@pytest.mark.parametrize("sent", [POST + b"X: ", head(10_000)], ids=["headers", "body"])
def test_a_trickle_does_not_hold_a_request_open(server, sent):
    with connect(server.url, sent) as connection:

        def trickle():
            for _ in range(400):
                connection.sendall(b"1")
                time.sleep(0.05)

        with pytest.raises(ConnectionError):
            trickle()


def test_a_slow_upload_a_slow_answer_and_an_idle_connection_are_not_cut_off(server):
    body = json.dumps({"prompt": "a", "max_tokens": 1500, "ignore_eos": True}).encode()
    padding = b" " * 20_000
    with connect(server.url, LIVE + b"\r\n") as idle:
        assert answer_on(idle)[0] == 200
        with connect(server.url, head(15 * len(padding) + len(body))) as connection:
            for _ in range(15):
                connection.sendall(padding)
                time.sleep(0.1)
            connection.sendall(body)
            assert answer_on(connection)[0] == 200
        idle.sendall(LIVE + b"\r\n")
        assert answer_on(idle)[0] == 200


def test_headers_are_limited_to_the_byte(server):
    def status(size):
        sent = (LIVE + b"X: ").ljust(size - 4, b"x") + b"\r\n\r\n"
        with connect(server.url, sent) as connection:
            code, text = answer_on(connection)
        return code, "--max-header-bytes" in text

    assert (status(4096), status(4097)) == ((200, False), (431, True))


def test_pipelined_requests_are_answered_but_not_queued_without_end(server):
    last = LIVE + b"Connection: close\r\n\r\n"
    for count, answered in (20, 21), (1000, 0):
        with connect(server.url, (LIVE + b"\r\n") * count + last) as connection:
            assert read_until_closed(connection).count(b"200 OK") == answered


def test_connections_are_limited(server):
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(connect(server.url, LIVE + b"\r\n")).recv(1)
        status, text = answer_on(stack.enter_context(connect(server.url)))
    assert (status, "--max-connections" in text) == (503, True)


def test_an_sse_client_that_never_reads_is_cut_off_and_its_call_cancelled(server):
    body = json.dumps({"prompt": "a", "stream": True, **ENDLESS}).encode()
    with connect(server.url, head(len(body)) + body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: not metric(server, "buffered_bytes"), 20)
        wait_for(lambda: server.api.load() == (0, 0, 0), 20)
        assert b"[DONE]" not in read_until_closed(connection)


@pytest.mark.parametrize("in_session", [False, True])
async def test_a_grpc_client_that_never_reads_has_its_call_ended(server, channel, in_session):
    stub = InferenceStub(channel)
    request = pb.GenerateRequest(text="a", options=ENDLESS)
    if in_session:
        call = stub.Session()
        await call.write(pb.SessionRequest(generate=request))
    else:
        call = stub.GenerateStream(request)
    await call.initial_metadata()
    await until(lambda: not metric(server, "open_streams"), 20)
    code, details = await failure(drain(call))
    assert (code, "--client-timeout" in details) == (Code.DEADLINE_EXCEEDED, True)


async def test_an_rpc_must_send_its_request_but_a_session_may_idle(channel):
    session = InferenceStub(channel).Session()
    method = channel.stream_stream("/tailrace.v1.Inference/Generate")
    code, details = await failure(drain(method()))
    assert (code, "--client-timeout" in details) == (Code.DEADLINE_EXCEEDED, True)
    assert (await failure(drain(method(iter([])))))[0] == Code.INVALID_ARGUMENT
    await asyncio.sleep(0.5)
    await session.write(pb.SessionRequest(generate={"text": "a"}))
    await session.done_writing()
    assert (await drain(session))[-1].end == pb.End()


def test_the_oldest_resumable_streams_are_forgotten_first(server):
    body = {"prompt": [5] * 8000, "max_tokens": 2, "stream": True, "resumable": True}
    ids = [server.api.post(**body).headers["x-stream-id"] for _ in range(10)]
    statuses = [server.api.http.get(f"/v1/streams/{each}").status_code for each in ids]
    kept = statuses.count(200)
    assert statuses == [410] * (10 - kept) + [200] * kept
    assert 5 <= kept <= 8  # each takes over 24,000 bytes
