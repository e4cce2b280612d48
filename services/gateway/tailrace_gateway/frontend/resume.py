"""What any gateway needs to rebuild a resumable call: its stream id and its stored context."""

import base64
from collections.abc import Sequence
from http import HTTPStatus
from typing import Literal

from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

from tailrace_gateway.frontend.call import Call, ResponseOptions
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_shared.errors import RequestError, UnknownStreamError
from tailrace_shared.events import FORMAT_VERSION, ID_BYTES
from tailrace_shared.v1.events_pb2 import Position, Request, StreamId


class CallContext(BaseModel):
    """A stored format: a field that is added here, or in a class used here, needs a default."""

    version: Literal[1] = 1
    model_key: str
    request_ids: list[str]
    prompts: list[list[int]]
    decoding: DetokenizeOptions
    presentation: ResponseOptions


def context_of(call: Call) -> bytes:
    context = CallContext(
        model_key=call.model.key,
        request_ids=[request.id.hex() for request in call.requests],
        prompts=call.prompts,
        decoding=call.decoding,
        presentation=call.presentation,
    )
    return context.model_dump_json().encode()


def rebuild_call(first: Request, models: Sequence[Model]) -> Call:
    """Its other requests hold only what it takes to fold and to cancel them."""
    try:
        context = CallContext.model_validate_json(first.context)
    except ValidationError:
        raise UnknownStreamError from None
    if not (model := next((each for each in models if each.key == context.model_key), None)):
        raise RequestError(
            f"this gateway does not front the stream's model, {context.presentation.model_name}",
            status=HTTPStatus.NOT_FOUND,
        )
    others = [
        Request(id=bytes.fromhex(each), deadline_ms=first.deadline_ms)
        for each in context.request_ids[1:]
    ]
    return Call(model, context.prompts, [first, *others], context.decoding, context.presentation, 0)


def format_stream_id(position: Position, first: Request) -> str:
    parts = StreamId(version=FORMAT_VERSION, position=position, request_id=first.id)
    return base64.urlsafe_b64encode(parts.SerializeToString()).decode().rstrip("=")


def parse_stream_id(text: str) -> StreamId:
    try:
        parts = StreamId.FromString(base64.urlsafe_b64decode(text + "=="))
    except (ValueError, DecodeError):
        raise UnknownStreamError from None
    if parts.version != FORMAT_VERSION or len(parts.request_id) != ID_BYTES:
        raise UnknownStreamError
    return parts
