"""Keys, tenants, TLS and limits."""

import contextlib
import json
import socket
import ssl

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from structlog.testing import capture_logs

from tailrace_gateway.access import Access
from tailrace_gateway.settings import AccessSettings
from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support import certificates
from tests.support.deployment import launcher
from tests.support.processes import Service, wait_for

KEYS = "first-secret", "second-secret"
ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
LIMITS = (
    "--max-body-bytes=2M --max-json-depth=8 --max-n=4 --max-prompts=6 --max-stop-strings=2 "
    "--max-session-streams=2 --max-num-queued-reqs=6 --max-tenant-requests=4"
)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    ca, identity = certificates.save(tmp_path_factory.mktemp("tls"))
    flags = (
        "--port=0",
        "--grpc-port=0",
        "--ssl-certfile",
        identity,
        "--api-key",
        *KEYS,
        *LIMITS.split(),
    )
    with Service("serve", tiny, *flags, launcher=launcher("fake", 0.002)) as made:
        trust = ssl.create_default_context(cafile=ca)

        def client(key):
            return httpx.Client(base_url=made.url, verify=trust, headers=bearer(key), timeout=30)

        made.client = client
        made.first = client(KEYS[0])
        made.second = client(KEYS[1])
        made.channel = grpc.secure_channel(
            made.says(r"gRPC +(\S+)")[1], grpc.ssl_channel_credentials(ca.read_bytes())
        )
        with made.channel:
            yield made
        assert not any(text in made.output for text in (*KEYS, "Traceback"))


@pytest.fixture(autouse=True)
def wait_until_idle(server):
    wait_for(lambda: "tailrace:open_streams 0.0" in server.first.get("/metrics").text, 5)


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def metadata(key):
    return list(bearer(key).items())


@pytest.mark.parametrize("key", [None, "wrong", KEYS[0][:-1]])
def test_every_route_and_rpc_but_health_refuses_a_bad_key(server, key):
    paths = server.first.get("/openapi.json").json()["paths"] | {
        "/openapi.json": ["get"],
        "/x": ["get"],
    }
    assert len(paths) >= 13
    stranger = server.client(key)
    for path, methods in paths.items():
        for method in methods:
            status = stranger.request(method, path).status_code
            assert status == (200 if path.startswith("/health") else 401), path
    assert stranger.get("/health").json() == {"status": "ok"}

    methods = [
        f"/{m.containing_service.full_name}/{m.name}"
        for m in pb.DESCRIPTOR.services_by_name["Inference"].methods
    ]
    for method in *methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo":
        with pytest.raises(grpc.RpcError) as caught:
            list(server.channel.stream_stream(method)(iter([b""]), metadata=metadata(key)))
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    check = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == check.SERVING


def test_tenants_share_no_cache_and_no_streams(server):
    def cached(client):
        usage = client.post("/v1/completions", json={"prompt": [9] * 40}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(each) for each in (server.first, server.second, server.first)] == [0, 0, 32]
    with server.first.stream("POST", "/v1/completions", json=ENDLESS | {"resumable": True}) as r:
        stream_id = r.headers["x-stream-id"]
    for method in "GET", "DELETE":
        assert server.second.request(method, f"/v1/streams/{stream_id}").status_code == 404
    cancel = InferenceStub(server.channel).Cancel
    request = pb.CancelRequest(stream_id=stream_id)
    with pytest.raises(grpc.RpcError, match="no stream has this id"):
        cancel(request, metadata=metadata(KEYS[1]))
    cancel(request, metadata=metadata(KEYS[0]))


def test_a_tenant_fills_its_own_queue_before_the_gateways(server):
    with contextlib.ExitStack() as stack:

        def start(client, n):
            return stack.enter_context(
                client.stream("POST", "/v1/completions", json=ENDLESS | {"n": n})
            )

        assert start(server.first, 4).status_code == 200
        refusals = {"--max-tenant-requests": start(server.first, 1)}
        assert start(server.second, 2).status_code == 200
        refusals["--max-num-queued-reqs"] = start(server.second, 1)
        for flag, refusal in refusals.items():
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
            assert flag in refusal.read().decode()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"padding": "x" * 2**21}, 413, "--max-body-bytes"),
        ({"padding": json.loads("[" * 8 + "]" * 8)}, 400, "--max-json-depth"),
        ({"guided_json": '{"items":' * 9 + "{}" + "}" * 9}, 400, "--max-json-depth"),
        ({"n": 5}, 400, "--max-n"),
        ({"prompt": ["a"] * 4, "n": 2}, 400, "--max-prompts"),
        ({"stop": list("abc")}, 400, "--max-stop-strings"),
        ({"prompt": "x" * (2**20 + 1)}, 400, "1048577 characters"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_past_a_limit_is_refused_with_the_cause(server, body, status, cause):
    response = server.first.post("/v1/completions", json={"prompt": "a"} | body)
    assert response.status_code == status
    assert cause in response.text


def test_a_session_refuses_requests_past_max_session_streams(server):
    generate = {"text": "a", "options": {"max_tokens": 100, "ignore_eos": True}}
    requests = (pb.SessionRequest(tag=tag, generate=generate) for tag in "abc")
    answers = InferenceStub(server.channel).Session(requests, metadata=metadata(KEYS[0]))
    ends = {each.tag: each.end.code for each in answers if each.HasField("end")}
    assert ends == {"a": 0, "b": 0, "c": grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]}


@pytest.mark.parametrize(
    ("host", "keys", "warns"), [("0.0.0.0", (), 1), ("0.0.0.0", KEYS, 0), ("127.0.0.1", (), 0)]
)
def test_listening_beyond_loopback_with_no_key_warns(host, keys, warns):
    with socket.socket() as never_listening, capture_logs() as logs:
        never_listening.bind((host, 0))
        Access(AccessSettings(host, keys)).warn_if_open(never_listening)
    assert len(logs) == warns
