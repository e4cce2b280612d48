"""Stored contexts pass both ways between this checkout and each release."""

import json
from dataclasses import replace

import pytest

from tailrace_gateway.apis.openai.api import OPENAI
from tailrace_gateway.apis.registry import APIS
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.frontend.resume import encode_context, rebuild_call
from tailrace_gateway.grpc.requests import parse_generate
from tailrace_shared.v1 import inference_pb2 as pb
from tests.release import builds, samples
from tests.release.compare import differences
from tests.support.frontends import make_call, make_frontend


@pytest.fixture(params=builds.RELEASES)
def released_requests(request):
    """The requests with a context that a release stored."""
    records = samples.load(builds.RECORDED / request.param, "kafka.json")["records"]
    requests = map(samples.message_of, samples.in_topic(records, "requests"))
    with_context = [each for each in requests if each.context]
    assert with_context
    return with_context


def test_a_released_context_is_resumed_as_openai_and_loses_nothing(model, released_requests):
    for first in released_requests:
        released = json.loads(first.context)
        call = rebuild_call(first, [replace(model, key=released["model_key"])])
        assert APIS.api_for_resume(call.writer) is OPENAI
        assert call.writer.options["final_usage"] == released["presentation"]["final_usage"]
        assert differences(released, json.loads(encode_context(call))) == []


async def test_a_new_context_has_every_field_that_a_release_reads(model, released_requests):
    frontend = make_frontend(model)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    from_http = await make_call(
        frontend, prompt="a", stream=True, resumable=True, stream_options=usage
    )
    rpc = pb.GenerateRequest(text="a", options={"resumable": True})
    parsed = parse_generate(rpc, frontend.limits, stream=True)
    with await frontend.open(parsed, Caller("grpc")) as stream:
        from_grpc = stream.call

    released = json.loads(released_requests[0].context)
    for call, shows_usage in (from_http, True), (from_grpc, False):
        stored = json.loads(call.requests[0].context)
        assert stored["version"] == released["version"]
        assert stored.keys() >= released.keys()
        assert stored["decoding"].keys() >= released["decoding"].keys()
        assert stored["presentation"].keys() >= released["presentation"].keys()
        assert stored["presentation"]["final_usage"] is shows_usage
        assert stored["presentation"]["running_usage"] is shows_usage
        rebuilt = rebuild_call(call.requests[0], [model])
        assert rebuilt.writer == call.writer
        assert APIS.api_for_resume(rebuilt.writer) is OPENAI
