"""Traces, logs, metrics and probes of a gateway and an engine around Kafka."""

import asyncio
import json
import operator
import os
import re
import signal
from pathlib import Path

import grpc
import httpx
import pytest

from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support import kafka, pipelines
from tests.support.deployment import Deployment, connect
from tests.support.jobs import job
from tests.support.processes import wait_for
from tests.support.streams import Reader, client, until
from tests.support.telemetry import Collector, scrape

SECRET = "a prompt that is private"
WANT = {
    "prompt_tokens_total": 80,
    "generation_tokens_total": 32,
    "request_success_total": 2,
    "prefix_cache_queries_total": 80,
    "prefix_cache_hits_total": 32,
    "time_to_first_token_seconds_count": 2,
    "inter_token_latency_seconds_count": 30,
    "e2e_request_latency_seconds_count": 2,
    "request_queue_time_seconds_count": 2,
    "request_prefill_time_seconds_count": 2,
    "request_decode_time_seconds_count": 2,
    "request_prompt_tokens_sum": 80,
    "request_generation_tokens_sum": 32,
}
OPS = Path(__file__).parents[2] / "ops"


@pytest.fixture(scope="module")
def fleet(broker, tiny, tmp_path_factory):
    with Collector() as collector, Deployment(broker, tiny, core="fake") as made:
        env = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        by_http = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_SERVICE_NAME": "mill",
        }
        pipeline = pipelines.save(tmp_path_factory.mktemp("pipeline"), "rows", made.prefix)
        made.gateway_service = made.gateway(
            f"--pipeline={pipeline}",
            "--grpc-port=0",
            "--otlp-traces-endpoint",
            collector.grpc_url,
            env=env,
        )
        flags = "--port=0", "--max-num-seqs=2", "--read-ahead=5", "--step-timeout=4"
        made.engine_service = made.engine(*flags, env=env | by_http)
        made.api = connect(made.gateway_service, 1)
        made.collector = collector
        made.engine_url = made.engine_service.says(r"Metrics +(\S+)/metrics")[1]
        yield made


@pytest.mark.parametrize("api", ["http", "grpc", "kafka"])
async def test_one_connected_trace_from_each_api(fleet, api):
    trace_id = os.urandom(16)
    caller = os.urandom(8)
    header = f"00-{trace_id.hex()}-{caller.hex()}-01"
    if api == "http":
        body = {"prompt": SECRET, "min_tokens": 16, "request_id": "forged\n{}"}
        fleet.api.http.post("/v1/completions", json=body, headers={"traceparent": header})
    elif api == "grpc":
        with grpc.insecure_channel(fleet.gateway_service.says(r"gRPC +(\S+)")[1]) as channel:
            request = pb.GenerateRequest(text=SECRET, options={"min_tokens": 16})
            InferenceStub(channel).Generate(request, metadata=[("traceparent", header)])
    else:
        async with kafka.producer(fleet.broker) as producer:
            line = job("a", prompt=SECRET, min_tokens=16)
            headers = [("traceparent", header.encode())]
            await producer.send(f"{fleet.prefix}.jobs", line, headers=headers)
    await until(lambda: len(fleet.collector.spans(trace_id)) >= 6)
    spans = fleet.collector.spans(trace_id)
    names = {span.span_id: span.name.split()[0] for _, span in spans} | {caller: "caller"}
    assert sorted((service, names[s.parent_span_id], names[s.span_id]) for service, s in spans) == [
        ("mill", "process", "decode"),
        ("mill", "process", "prefill"),
        ("mill", "process", "queue"),
        ("mill", "send", "process"),
        ("tailrace-gateway", "caller", "text_completion"),
        ("tailrace-gateway", "text_completion", "send"),
    ]
    [logged] = [
        json.loads(line)
        for line in fleet.gateway_service.output.splitlines()
        if trace_id.hex() in line
    ]
    assert (logged["door"], logged["status"], logged["output_tokens"]) == (api, 200, 16)
    assert SECRET not in str(spans) + fleet.gateway_service.output + fleet.engine_service.output


def metrics(fleet):
    """The gateway's metrics, and the engine's."""
    return scrape(f"{fleet.api.url}/metrics"), scrape(f"{fleet.engine_url}/metrics")


def test_metrics_count_once_and_have_every_name_that_ops_uses(fleet):
    before = operator.add(*metrics(fleet))
    for _ in "ab":
        fleet.api.ask(prompt=[7] * 40, min_tokens=16)
    gateway, engine = metrics(fleet)
    assert not {name for name in gateway.keys() & engine.keys() if name.startswith("vllm:")}
    grown = gateway + engine - before
    assert {name: grown[f"vllm:{name}"] for name in WANT} == WANT
    used = "".join(path.read_text() for path in OPS.rglob("*") if path.suffix in (".yaml", ".json"))
    assert (
        set(re.findall(r"\b(?:vllm|tailrace):[a-z_0-9]+", used)) <= gateway.keys() | engine.keys()
    )


async def test_waiting_requests_include_the_backlog_in_kafka(fleet):
    def requests(state):
        return scrape(f"{fleet.engine_url}/metrics")[f"vllm:num_requests_{state}"]

    async with client() as http:
        reader = Reader({"prompt": "a", "n": 30, "max_tokens": 8000, "ignore_eos": True})
        reading = asyncio.create_task(reader.start(http, fleet.api.url))
        await until(lambda: requests("waiting") == 28)
        # The gateway hears of the engine's own running and waiting requests a moment later.
        await until(lambda: fleet.api.load()[:2] == (2, 3))
        assert metrics(fleet)[0]["tailrace:reply_topics_leased"] == 1
        reading.cancel()
    await until(lambda: requests("running") == 0 and requests("waiting") == 0)


async def test_readiness_follows_the_cores_progress(fleet):
    def statuses(path):
        return [httpx.get(url + path).status_code for url in (fleet.api.url, fleet.engine_url)]

    assert statuses("/health/ready") == [200, 200]
    fleet.engine_service.children()[0].send_signal(signal.SIGSTOP)
    answer = asyncio.create_task(asyncio.to_thread(fleet.api.ask, prompt="a"))
    await until(lambda: statuses("/health/ready") == [503, 503])
    assert statuses("/health/live") == [200, 200]
    await answer
    wait_for(lambda: statuses("/health/ready") == [200, 200])
    assert metrics(fleet)[1]["tailrace:core_restarts_total"] == 1
