"""Parses inference.proto's requests. Their options are copied to the Frontend's by field name."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct

from tailrace_gateway.apis.encoding import parse_json
from tailrace_gateway.apis.registry import GRPC_WRITER
from tailrace_gateway.apis.scoring.requests import RerankBody, ScoreBody
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options, PoolingOptions, Prompt
from tailrace_gateway.frontend.limits.checks import check_json_shape
from tailrace_gateway.frontend.request import FrontendRequest, WriterSpec
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import inference_pb2 as pb


def parse_generate(
    request: pb.GenerateRequest, limits: LimitSettings, *, stream: bool
) -> FrontendRequest:
    options = Options.parse(to_json(request.options) | {"model": request.model, "stream": stream})
    inputs: Chat | list[Prompt]
    match request.WhichOneof("input"):
        case "text":
            inputs = [request.text]
        case "token_ids":
            inputs = [list(request.token_ids.ids)]
        case "chat":
            inputs = parse_chat(request.chat, limits)
        case _:
            raise RequestError("set one of text, token_ids and chat", "input")
    return FrontendRequest(inputs=inputs, options=options, writer=WriterSpec(GRPC_WRITER))


def parse_texts(
    request: pb.EmbedRequest | pb.ClassifyRequest, task: Literal["embed", "classify"]
) -> FrontendRequest:
    if not request.texts:
        raise RequestError("texts must not be empty", "texts")
    fields = to_json(request)
    return FrontendRequest(
        inputs=list(request.texts),
        options=Options.parse(fields),
        pooling=PoolingOptions.parse(fields),
        writer=WriterSpec(GRPC_WRITER),
        task=task,
    )


def parse_score(request: pb.ScoreRequest) -> FrontendRequest:
    return ScoreBody.parse(to_json(request)).to_request()


def parse_rerank(request: pb.RerankRequest) -> FrontendRequest:
    return RerankBody.parse(to_json(request) | {"query": request.query}).to_request()


def parse_chat(chat: pb.Chat, limits: LimitSettings) -> Chat:
    """The proto's tools and tool calls are flat. Templates expect each inside a `function`."""
    fields: dict[str, Any] = to_json(chat)
    functions = fields.get("tools", [])
    for function in functions:
        if function.get("parameters"):
            function["parameters"] = parse_json(function["parameters"].encode())
    fields["tools"] = [{"function": function} for function in functions]
    if chat.named_tool:
        fields["tool_choice"] = {"function": {"name": chat.named_tool}}
    for given, message in zip(chat.messages, fields.get("messages", []), strict=True):
        message["tool_calls"] = [tool_call_fields(call) for call in given.tool_calls]
        if given.parts and given.content:
            raise RequestError("a message takes content or parts, not both", "messages")
        if given.parts:
            message["content"] = [part_fields(part) for part in message.pop("parts")]
    check_json_shape(fields, limits)
    return Chat.parse(fields)


def part_fields(part: dict[str, Any]) -> dict[str, Any]:
    """The one field that is set names the part's type."""
    return part | {"type": next(iter(part), None)}


def tool_call_fields(call: pb.ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def to_json(value: Any) -> Any:
    """The fields that are set, as JSON would hold them. MessageToDict makes strings of int64s."""
    if isinstance(value, Struct):
        try:
            return restore_integers(MessageToDict(value))
        except ValueError as error:
            raise RequestError(f"a Struct is not valid JSON: {error}") from None
    if isinstance(value, Message):
        return {field.name: to_json(member) for field, member in value.ListFields()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [to_json(member) for member in value]
    return value


def restore_integers(value: Any) -> Any:
    """A Struct has only doubles, and a template would print 3 as 3.0."""
    if isinstance(value, dict):
        return {name: restore_integers(member) for name, member in value.items()}
    if isinstance(value, list):
        return [restore_integers(member) for member in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
