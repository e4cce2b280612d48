"""What any gateway needs to rebuild a resumable call: its stream id and its stored context."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal

from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

from tailrace_gateway.frontend.call import Call, ResponseOptions
from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_gateway.frontend.request import WriterSpec
from tailrace_shared.errors import RequestError, UnknownStreamError
from tailrace_shared.events import FORMAT_VERSION, ID_BYTES
from tailrace_shared.v1.events_pb2 import Position, Request, StreamId

UNNAMED_WRITER = ""  # Release 920afdb stored no writer's name.
RELEASED_WRITER_OPTIONS = "final_usage", "running_usage", "embedding_format"


@dataclass(frozen=True, kw_only=True)
class StoredResponseOptions(ResponseOptions):
    """Release 920afdb keeps RELEASED_WRITER_OPTIONS here, and cannot resume a call without them."""

    final_usage: bool = False
    running_usage: bool = False
    embedding_format: str | None = None


class CallContext(BaseModel):
    """A stored format, which gateways of other releases read too.

    Never rename a field, here or in a class that is used here. Give each new field a default.
    """

    # Version 2 has `decoding.reply`. A gateway that does not know it would give other events.
    version: Literal[1, 2] = 1
    model_key: str
    request_ids: list[str]
    prompts: list[list[int]]
    decoding: DetokenizeOptions
    presentation: StoredResponseOptions
    writer: WriterSpec | None = None


def encode_context(call: Call) -> bytes:
    """The context that goes in the first request of a resumable call."""
    context = CallContext(
        version=2 if call.detokenize_options.reply else 1,
        model_key=call.model.key,
        request_ids=[request.id.hex() for request in call.requests],
        prompts=call.prompts,
        decoding=call.detokenize_options,
        presentation=stored_response_options(call),
        writer=call.writer,
    )
    return context.model_dump_json().encode()


def stored_response_options(call: Call) -> StoredResponseOptions:
    fields: dict[str, Any] = dict(vars(call.response_options))
    for name in RELEASED_WRITER_OPTIONS:
        if name in call.writer.options:
            fields[name] = call.writer.options[name]
    return StoredResponseOptions(**fields)


def stored_writer(context: CallContext) -> WriterSpec:
    if context.writer:
        return context.writer
    options = {name: getattr(context.presentation, name) for name in RELEASED_WRITER_OPTIONS}
    return WriterSpec(UNNAMED_WRITER, options)


def rebuild_call(first: Request, models: Sequence[Model]) -> Call:
    """Rebuild a call from its first request, well enough to replay it or to cancel it.

    The call's other requests get only their ids and their deadline.
    """
    try:
        context = CallContext.model_validate_json(first.context)
    except ValidationError:
        raise UnknownStreamError from None
    model = next((each for each in models if each.key == context.model_key), None)
    if not model:
        raise RequestError(
            f"this gateway does not serve the stream's model, {context.presentation.model_name}",
            status=HTTPStatus.NOT_FOUND,
        )
    others = [
        Request(id=bytes.fromhex(request_id), deadline_ms=first.deadline_ms)
        for request_id in context.request_ids[1:]
    ]
    return Call(
        model=model,
        prompts=context.prompts,
        requests=[first, *others],
        detokenize_options=context.decoding,
        response_options=context.presentation,
        writer=stored_writer(context),
        timeout=0,  # A replay has no timer of its own.
        resumable=True,
    )


def format_stream_id(position: Position, first: Request) -> str:
    """A stream id says where on the bus the call's first request is, and which request it is."""
    stream_id = StreamId(version=FORMAT_VERSION, position=position, request_id=first.id)
    return base64.urlsafe_b64encode(stream_id.SerializeToString()).decode().rstrip("=")


def parse_stream_id(text: str) -> StreamId:
    try:
        stream_id = StreamId.FromString(base64.urlsafe_b64decode(text + "=="))
    except (ValueError, DecodeError):
        raise UnknownStreamError from None
    if stream_id.version != FORMAT_VERSION or len(stream_id.request_id) != ID_BYTES:
        raise UnknownStreamError
    return stream_id
