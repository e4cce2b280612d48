"""Servers that are started from vLLM's command lines, and what their operators rely on."""

import json
import os
import shlex
import shutil
import socket
import ssl
import time

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailrace_shared.v1 import inference_pb2 as pb
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub
from tests.support import certificates
from tests.support.adapters import adapted_logits, save_adapter
from tests.support.api import Api, sse_data
from tests.support.deployment import Deployment, connect
from tests.support.processes import Service, wait_for

SECRET = "a private prompt"
PROMPT = list(range(5, 45))
GREEDY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "ignore_eos": True}
LONG_LINE = """
--served-model-name mill --host 127.0.0.1 --port 0 --grpc-port 0 -tp 1 -pp 1 -dp 2 -O3
--api-key one two --api-key-name alice bob --trust-remote-code --dtype auto --max-model-len auto
--gpu-memory-utilization 0.92 --num-gpu-blocks-override 512 --enable-expert-parallel
--async-scheduling --swap-space 16 --distributed-executor-backend mp --tokenizer-mode auto
--compilation-config '{"cudagraph_mode": "PIECEWISE"}' --limit-mm-per-prompt.image 0
--mm-encoder-tp-mode data --moe-backend triton --load-format safetensors --kv_cache_dtype float32
--enable-auto-tool-choice --enable-lora --max-loras 4 --max-lora-rank 64 --max-logprobs 5
--speculative-config.method ngram --speculative-config.num_speculative_tokens 3
--default-chat-template-kwargs '{"opening": "the mill"}' --enable-prompt-tokens-details
--override-generation-config.max_new_tokens 7 --log-stats-interval 0.2 --root-path /llm
"""
CONFIG = """
load-format: dummy
hf-overrides: {max_position_embeddings: 96}
language-model-only: true
disable-log-requests: true
enable-force-include-usage: true
return-tokens-as-token-ids: true
disable-fastapi-docs: true
no-console: true
port: 1
"""


@pytest.fixture(scope="module")
def server(tiny):
    variables = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with Service("serve", tiny, *shlex.split(LONG_LINE), env=variables) as server:
        yield server
        assert "Traceback" not in server.output
        assert SECRET not in server.output


@pytest.fixture(scope="module")
def api(server):
    api = Api(server.url)
    api.http.headers["authorization"] = "Bearer one"
    return api


def logged(server, **facts):
    """Wait for log lines that have these facts, and return them."""

    def matching():
        lines = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]
        return [line for line in lines if facts.items() <= line.items()]

    return wait_for(matching, 10, f"a line with {facts}")


def samples(api, name):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def load_adapter(http, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    return http.post("/v1/load_lora_adapter", json=body)


def tokens_of(api, **body):
    return api.ask(**GREEDY | body, return_token_ids=True)["choices"][0]["token_ids"]


def test_a_long_line_of_vllms_flags_takes_effect(server, api):
    assert server.output.count("--swap-space has no effect") == 1
    answer = api.ask(
        messages=[{"role": "user", "content": "a"}], ignore_eos=True, return_token_ids=True
    )
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("mill", 7)
    prompt = api.http.post("/detokenize", json={"tokens": answer["prompt_token_ids"]}).json()
    assert prompt["prompt"].endswith("assistant\nthe mill")
    assert "--max-logprobs" in api.post(prompt="a", logprobs=6).text
    assert api.http.get("/llm/v1/models/mill").json()["max_model_len"] == 512 * 16
    assert httpx.get(f"{server.url}/llm/health").status_code == 200
    assert httpx.get(f"{server.url}/llm/metrics").status_code == 401


def test_two_engines_share_the_work_and_a_prefix_stays_with_one(api):
    def ask(first):
        return api.ask(**GREEDY | {"prompt": [first, *PROMPT]})["usage"]["prompt_tokens_details"]

    assert [ask(first) for first in range(50, 70)] == [{"cached_tokens": 0}] * 20
    assert [ask(first) for first in range(50, 70)] == [{"cached_tokens": 32}] * 20
    by_engine = {
        each.labels["engine"]: each.value for each in samples(api, "vllm:prompt_tokens_total")
    }
    assert by_engine.keys() == {"0", "1"}
    assert all(by_engine.values())


def test_the_metrics_that_routers_read(api):
    api.ask(**GREEDY)
    cache, _ = samples(api, "vllm:cache_config_info")
    assert (cache.labels["block_size"], cache.labels["num_gpu_blocks"]) == ("16", "512")
    assert samples(api, "vllm:request_time_per_output_token_seconds_count")[0].value > 0
    hits = [samples(api, f"vllm:{old}prefix_cache_hits_total") for old in ("", "gpu_")]
    assert [each.value for each in hits[0]] == [each.value for each in hits[1]]


def test_a_call_logs_one_line_with_its_counts(server, api):
    response = api.post(**GREEDY)
    [line] = logged(server, request_id=response.headers["x-request-id"])
    want = {"route": "POST /v1/completions", "model": "mill", "key_name": "alice", "status": 200}
    want |= {"prompt_tokens": 40, "output_tokens": 6, "finish_reason": "length"}
    assert want.items() <= line.items()
    assert any(each["output_tokens_per_second"] for each in logged(server, event="load", engines=2))


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "cause"),
    [
        ("/v1/completions", {"prompt": SECRET}, "wrong", 401, "API key"),
        ("/v1/nothing", {}, "one", 404, "Not Found"),
        ("/v1/models", {}, "one", 405, "Method Not Allowed"),
        ("/v1/completions", SECRET, "one", 400, "JSON object"),
        ("/v1/completions", {"prompt": SECRET, "n": SECRET}, "one", 400, "n: Input should be"),
        ("/v1/completions", {"prompt": SECRET, "model": "gone"}, "one", 404, "does not exist"),
        (
            "/v1/completions",
            {"prompt": "a", "guided_regex": f"({SECRET}"},
            "one",
            400,
            "guided_regex",
        ),
        ("/v1/completions", {"prompt": ["a", SECRET * 999]}, "one", 400, "prompt[1] has"),
        ("/tokenize", {"messages": [{"role": "ghost"}]}, "one", 400, "template refused"),
    ],
)
def test_a_refusal_logs_one_line_with_its_id_and_cause(server, api, path, body, key, status, cause):
    response = api.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})
    [line] = logged(server, request_id=response.headers["x-request-id"])
    assert (response.status_code, line["status"], line["route"]) == (status, status, f"POST {path}")
    assert cause in line["cause"]
    assert "no ghosts" not in line["cause"]  # A template's own words may quote a message.


def test_a_clients_id_is_kept_and_a_streams_id_is_not_logged(server, api):
    response = api.http.get("/v1/streams/hidden-id", headers={"x-request-id": "mine"})
    assert response.headers["x-request-id"] == "mine"
    logged(server, request_id="mine", route="GET /v1/streams/{id}")
    assert "hidden-id" not in server.output
    assert "/health" not in server.output


def test_bytes_that_are_not_http_get_an_id_too(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), 10) as connection:
        connection.sendall(b"nonsense\r\n\r\n")
        reply = connection.recv(4096).decode()
    [line] = logged(server, cause="the request is not valid HTTP")
    assert f"x-request-id: {line['request_id']}" in reply


def test_grpc_logs_its_method_and_its_refusals(server):
    route = "/tailrace.v1.Inference/Generate"
    with grpc.insecure_channel(server.says(r"gRPC +(\S+)")[1]) as channel:
        generate = InferenceStub(channel).Generate
        key = [("authorization", "Bearer two")]
        generate(pb.GenerateRequest(text="a"), metadata=key)
        bad_requests = [({"text": "a"}, []), ({}, key), ({"text": "a", "model": "gone"}, key)]
        for fields, metadata in bad_requests:
            with pytest.raises(grpc.RpcError):
                generate(pb.GenerateRequest(**fields), metadata=metadata)
    assert [line["status"] for line in logged(server, route=route)] == [200, 401, 400, 404]
    logged(server, route=route, key_name="bob")


def test_adapters_come_and_go_while_the_server_runs(server, api, tiny, tmp_path):
    first = save_adapter(tiny, tmp_path / "first")
    second = save_adapter(tiny, tmp_path / "second", seed=1)

    def check_is(adapter):
        tokens = tokens_of(api, model="sql")
        logits = adapted_logits(tiny, adapter, PROMPT + tokens)[len(PROMPT) - 1 : -1]
        assert tokens == logits.argmax(-1).tolist()

    base = tokens_of(api)
    assert (
        load_adapter(api.http, "sql", first).text
        == "Success: LoRA adapter 'sql' added successfully."
    )
    check_is(first)
    assert api.http.get("/v1/models/sql").json()["parent"] == "mill"
    for name, path, words in [
        ("sql", second, "already been loaded"),
        ("mill", second, "the model's own name"),
        ("a,b", second, "lora_name"),
        ("other", tmp_path / "absent", "not a folder"),
        ("other", tiny, "adapter_config.json"),
    ]:
        response = load_adapter(api.http, name, path)
        assert (response.status_code, words in response.text) == (400, True), response.text

    # A request keeps the weights that it began with, even through a restart of its core.
    long = GREEDY | {"model": "sql", "max_tokens": 5000, "stream": True}
    want = api.post(**long).text
    with api.http.stream("POST", "/v1/completions", json=long) as response:
        pieces = response.iter_text()
        text = next(pieces)
        infos = samples(api, "vllm:lora_requests_info")
        assert "sql" in {each.labels["running_lora_adapters"] for each in infos}
        assert load_adapter(api.http, "sql", second, load_inplace=True).status_code == 200
        # The other engine is still healthy when the request's core dies, but has the new weights.
        cores = server.children()
        for core in cores if api.engines()[0]["running"] else reversed(cores):
            core.kill()
            time.sleep(0.3)
        text += "".join(pieces)
    assert joined(text) == joined(want)
    check_is(second)  # and not from the first one's cached blocks
    assert tokens_of(api) == base

    wait_for(lambda: not any(engine["stalled"] for engine in api.engines()))
    unload = {"lora_name": "sql"}
    assert api.http.post("/v1/unload_lora_adapter", json=unload).status_code == 200
    assert api.http.post("/v1/unload_lora_adapter", json=unload).status_code == 404
    assert api.post(**GREEDY, model="sql").status_code == 404


def joined(body):
    return "".join(chunk["choices"][0]["text"] for chunk in sse_data(body))


def test_a_config_file_starts_a_server_with_no_weights_and_mutual_tls(tiny, tmp_path):
    model = shutil.copytree(
        tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (tmp_path / "config.yaml").write_text(CONFIG)
    ca, identity = certificates.save(tmp_path)
    flags = "--ssl-certfile", identity, "--ssl-ca-certs", ca, "--ssl-cert-reqs=2", "--grpc-port=0"
    with Service(
        "serve", model, "--config", tmp_path / "config.yaml", "--port=0", *flags
    ) as server:
        context = ssl.create_default_context(cafile=ca)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health", verify=context)
        credentials = grpc.ssl_channel_credentials(ca.read_bytes())
        address = server.says(r"gRPC +(\S+)")[1]
        with grpc.secure_channel(address, credentials) as channel, pytest.raises(grpc.RpcError):
            InferenceStub(channel).ListModels(pb.ListModelsRequest(), timeout=10)
        credentials = grpc.ssl_channel_credentials(ca.read_bytes(), *[identity.read_bytes()] * 2)
        with grpc.secure_channel(address, credentials) as channel:
            assert InferenceStub(channel).ListModels(pb.ListModelsRequest(), timeout=10).models

        context.load_cert_chain(identity)
        api = Api(server.url)
        api.http = httpx.Client(base_url=server.url, verify=context, timeout=60)
        first, *_, last = api.chunks(**GREEDY, logprobs=0)
        assert first["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
        assert last["usage"]["completion_tokens"] == 6
        assert api.http.get("/v1/models").json()["data"][0]["max_model_len"] == 96
        assert [api.http.get(path).status_code for path in ("/", "/openapi.json")] == [404, 404]
        refused = load_adapter(api.http, "sql", tmp_path)
        assert (refused.status_code, "--allow-runtime-lora-updating" in refused.text) == (403, True)
        assert "request ended" not in server.output


def test_behind_kafka_an_adapter_is_loaded_at_the_engines_port(broker, tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path)
    with Deployment(broker, tiny) as made:
        engine = made.engine("--port=0", "--allow-runtime-lora-updating")
        api = connect(made.gateway(), 1)
        assert "--port of each engine" in load_adapter(api.http, "sql", adapter).text
        with httpx.Client(base_url=engine.says(r"Metrics +(\S+)/metrics")[1], timeout=60) as http:
            assert load_adapter(http, "sql", adapter).status_code == 200
        wait_for(lambda: api.http.get("/v1/models/sql").status_code == 200)
        [token] = tokens_of(api, model="sql", max_tokens=1)
    assert token == adapted_logits(tiny, adapter, PROMPT)[-1].argmax()
