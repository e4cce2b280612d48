"""A build's surface: what the inspector finds, and what its running services answer."""

import json
import subprocess
from pathlib import Path

import grpc
import httpx
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub
from prometheus_client.parser import text_string_to_metric_families

from tests.release import builds
from tests.release.compare import REQUIRED

INSPECTOR = Path(__file__).with_name("inspector.py")
SEEDED = {"seed": 1, "max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "the mill"}], **SEEDED}
STREAMED = {"stream": True, "resumable": True, "stream_options": {"include_usage": True}}
PROBES = {
    "health": ("GET", "/health", None),
    "version": ("GET", "/version", None),
}
CALLS = {
    "models": ("GET", "/v1/models", None),
    "completion": ("POST", "/v1/completions", {"prompt": "the mill", **SEEDED}),
    "streamed completion": ("POST", "/v1/completions", {"prompt": "the", **SEEDED, **STREAMED}),
    "chat": ("POST", "/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1}),
    "streamed chat": ("POST", "/v1/chat/completions", CHAT | STREAMED),
    "tokenize": ("POST", "/tokenize", {"prompt": "the", "return_token_strs": True}),
    "detokenize": ("POST", "/detokenize", {"tokens": [5]}),
    "bad option": ("POST", "/v1/completions", {"prompt": "the", "top_p": 7}),
    "unknown model": ("POST", "/v1/completions", {"prompt": "the", "model": "other"}),
    "unknown stream": ("GET", "/v1/streams/other", None),
}


def describe(build, broker, models):
    with builds.Fleet(broker, models) as fleet:
        gateway = fleet.gateway(build, "--grpc-port=0")
        engine = fleet.engine(build, f"--api-key={builds.API_KEY}")
        flags = *builds.engine_flags(models), "--port=0", f"--api-key={builds.API_KEY}"
        alone = fleet.enter_context(build.start("serve", *flags))
        surface = inspect(build)
        builds.wait_until_serving(gateway)
        return surface | {
            "gateway": describe_service(gateway.url, PROBES | CALLS),
            "engine": describe_service(builds.engine_url(engine), PROBES),
            "serve": describe_serve(alone.url),
            "gRPC services": grpc_services(gateway.says(r"gRPC +(\S+)")[1]),
        }


def inspect(build):
    command = build.python, "-I", INSPECTOR
    environment = builds.clean_environment()
    printed = subprocess.check_output(command, env=environment, timeout=180)
    return json.loads(printed)


def describe_service(url, calls):
    with (
        httpx.Client(base_url=url, headers=builds.AUTHORIZATION, timeout=120) as http,
        httpx.Client(base_url=url, timeout=120) as stranger,
    ):
        routes = describe_routes(http.get("/openapi.json").json())
        for route, facts in routes.items():
            method, path = route.split()
            facts["needs a key"] = stranger.request(method, path).status_code == 401
        answers = {
            name: describe_answer(http.request(method, path, json=body))
            for name, (method, path, body) in calls.items()
        }
        # Last, since a labelled metric has no samples before the first call.
        metrics = describe_metrics(http.get("/metrics").text)
    return {"routes": routes, "answers": answers, "metrics": metrics}


def describe_serve(url):
    """Only the names of its routes and metrics. Their details are the gateway's and engine's."""
    described = describe_service(url, CALLS)
    return {"routes": sorted(described["routes"]), "metrics": sorted(described["metrics"])}


def describe_routes(spec):
    routes = {}
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            facts = routes[f"{method.upper()} {path}"] = {}
            if body := operation.get("requestBody"):
                facts["body"] = describe_schema(body["content"]["application/json"]["schema"], spec)
    return routes


def describe_schema(schema, spec, inside=()):
    """A JSON Schema as the types that it allows, without the names of its classes."""
    described = {}
    if "default" in schema:
        default = schema["default"]
        # An object's default gains a key with each new field. A list's must not grow.
        described["default"] = default if isinstance(default, dict) else json.dumps(default)
    if reference := schema.get("$ref"):
        if reference in inside:  # It holds itself, as a block that holds blocks does.
            return described
        return described | describe_schema(follow(reference, spec), spec, (*inside, reference))
    for member in schema.get("anyOf", []) + schema.get("oneOf", []):
        described = merge(described, describe_schema(member, spec, inside))
    if "type" not in schema:
        return described
    facts = {}
    if "enum" in schema or "const" in schema:
        facts["values"] = schema.get("enum") or [schema["const"]]
    if "items" in schema:
        facts["items"] = describe_schema(schema["items"], spec, inside)
    if "properties" in schema:
        facts[REQUIRED] = schema.get("required", [])
        for name, each in schema["properties"].items():
            facts[name] = describe_schema(each, spec, inside)
    return described | {schema["type"]: facts}


def follow(reference, spec):
    target = spec
    for key in reference.split("/")[1:]:
        target = target[key.replace("~1", "/")]
    return target


def merge(first, second):
    """The union of two descriptions."""
    if isinstance(first, list):
        return first + [member for member in second if member not in first]
    if not isinstance(first, dict):
        return first
    merged = first | second
    for key in first.keys() & second.keys():
        if key == REQUIRED:
            merged[key] = [name for name in first[key] if name in second[key]]
        else:
            merged[key] = merge(first[key], second[key])
    return merged


def describe_answer(response):
    kind = response.headers["content-type"].partition(";")[0]
    if kind == "text/event-stream":
        frames = [line[6:] for line in response.text.split("\n") if line.startswith("data: {")]
        body = [json.loads(frame) for frame in frames]
    else:
        body = response.json()
    return {
        "status": response.status_code,
        "content type": kind,
        "headers": sorted(name for name in response.headers if name.startswith("x-")),
        "fields": sorted(set(fields_of(body))),
    }


def fields_of(value, path=""):
    """Each path in a JSON document, with the type that is there."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields_of(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from fields_of(member, f"{path}[]")
    else:
        yield f"{path}: {type(value).__name__}"


def describe_metrics(text):
    described = {}
    for family in text_string_to_metric_families(text):
        labels = {label for sample in family.samples for label in sample.labels}
        facts = described[family.name] = {"type": family.type, "labels": sorted(labels)}
        if family.type == "histogram":
            bounds = {sample.labels["le"] for sample in family.samples if "le" in sample.labels}
            facts["buckets"] = sorted(bounds, key=float)
    return described


def grpc_services(address):
    asked = iter([ServerReflectionRequest(list_services="")])
    metadata = [("authorization", builds.AUTHORIZATION["Authorization"])]
    with grpc.insecure_channel(address) as channel:
        [answer] = ServerReflectionStub(channel).ServerReflectionInfo(asked, metadata=metadata)
    return sorted(service.name for service in answer.list_services_response.service)
