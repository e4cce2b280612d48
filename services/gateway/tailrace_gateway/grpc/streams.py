"""Opens the stream for an RPC's request, within the memory budget."""

from collections.abc import Mapping

from google.protobuf.message import Message

from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import Claim
from tailrace_gateway.frontend.limits.checks import check_num_objects
from tailrace_gateway.frontend.limits.sizes import parsed_json_size, parsed_size
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.requests import parse_generate
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.v1 import inference_pb2 as pb


def claim_memory_to_parse(request: Message, claim: Claim, limits: LimitSettings) -> None:
    """Claim the memory that the request will take as Python objects, or raise RequestError."""
    num_values = 0
    num_objects = 1
    unvisited = [request]
    while unvisited:
        for field, value in unvisited.pop().ListFields():
            members = value if field.is_repeated else [value]
            if isinstance(members, Mapping):
                num_values += len(members)  # the keys
                members = members.values()
            num_values += len(members)
            if isinstance(next(iter(members), None), Message):
                num_objects += len(members)
                check_num_objects(num_objects, limits)
                unvisited += members
    raw = request.SerializeToString()  # Schemas and tool arguments are JSON text inside it.
    fields_size = parsed_size(0, num_values=num_values, num_objects=num_objects)
    claim.resize(parsed_json_size(raw) + fields_size)
    claim.request_size = parsed_size(len(raw), num_objects=num_objects)


async def open_stream(
    frontend: Frontend, request: pb.GenerateRequest, claim: Claim, *, stream: bool
) -> Stream:
    parsed = parse_generate(request, frontend.limits, stream=stream)
    opened = await frontend.open(parsed, claim.caller)
    claim.follow(opened)
    return opened


async def resume_stream(frontend: Frontend, request: pb.ResumeRequest, claim: Claim) -> Stream:
    stream = await frontend.resume(request.stream_id, claim.caller)
    claim.follow(stream)
    return stream
