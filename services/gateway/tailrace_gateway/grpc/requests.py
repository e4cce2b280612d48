"""inference.proto's requests in the Frontend's terms."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from tailrace_gateway.apis.openai.requests import parse_json
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options
from tailrace_gateway.frontend.input.prompts import Source
from tailrace_gateway.frontend.limits.budget import Claim
from tailrace_gateway.frontend.limits.checks import check_depth, check_objects
from tailrace_gateway.frontend.limits.sizes import parsed_json_size, parsed_size
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import inference_pb2 as pb


def admit(request: Message, claim: Claim, limits: LimitSettings) -> None:
    """Claims the memory that parsing takes, or raises RequestError."""
    values = 0
    objects = 1
    unvisited = [request]
    while unvisited:
        for field, value in unvisited.pop().ListFields():
            members = value if field.is_repeated else [value]
            if isinstance(members, Mapping):
                values += len(members)
                members = members.values()
            values += len(members)
            if isinstance(next(iter(members), None), Message):
                objects += len(members)
                check_objects(objects, limits)
                unvisited += members
    raw = request.SerializeToString()  # schemas and tool arguments are JSON inside it
    claim.resize(parsed_json_size(raw) + parsed_size(0, values, objects))
    claim.request_size = parsed_size(len(raw), objects=objects)


def plain(value: Any) -> Any:
    """The fields that are set, as JSON would hold them. MessageToDict makes strings of int64s."""
    if isinstance(value, Struct):
        try:
            return whole_numbers(MessageToDict(value))
        except ValueError as error:
            raise RequestError(f"a Struct is not valid JSON: {error}") from None
    if isinstance(value, Message):
        return {field.name: plain(each) for field, each in value.ListFields()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [plain(each) for each in value]
    return value


def whole_numbers(value: Any) -> Any:
    """A Struct has only doubles, and a template would print 3 as 3.0."""
    if isinstance(value, dict):
        return {name: whole_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [whole_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


async def open_request(
    frontend: Frontend, request: pb.GenerateRequest, claim: Claim, *, stream: bool
) -> Stream:
    source, options = parse_request(request, frontend.limits, stream=stream)
    opened = await frontend.open(source, options, claim.caller)
    claim.follow(opened)
    return opened


def parse_request(
    request: pb.GenerateRequest, limits: LimitSettings, *, stream: bool
) -> tuple[Source, Options]:
    options = Options.parse(plain(request.options) | {"model": request.model, "stream": stream})
    match request.WhichOneof("input"):
        case "text":
            return [request.text], options
        case "token_ids":
            return [list(request.token_ids.ids)], options
        case "chat":
            check_depth(chat := chat_fields(request.chat), limits)
            return Chat.parse(chat), options
    raise RequestError("set one of text, token_ids and chat", "input")


def chat_fields(chat: pb.Chat) -> dict[str, Any]:
    fields: dict[str, Any] = plain(chat)
    for tool in fields.get("tools", ()):
        if schema := tool.get("parameters"):
            tool["parameters"] = parse_json(schema.encode())
    fields["tools"] = [{"function": tool} for tool in fields.get("tools", ())]
    if chat.named_tool:
        fields["tool_choice"] = {"function": {"name": chat.named_tool}}
    for given, message in zip(chat.messages, fields.get("messages", ()), strict=True):
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in given.tool_calls
        ]
    return fields
