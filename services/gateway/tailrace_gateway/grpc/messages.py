"""inference.proto's messages to the Frontend's terms, and back."""

from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from grpc import StatusCode

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.choice import Delta
from tailrace_gateway.frontend.options import Chat, Options, Prompt
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST, Stream
from tailrace_gateway.frontend.usage import Usage
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.inference_pb2 import GenerateRequest, GenerateResponse

MESSAGE_LENGTH = 600  # escaped, it must fit the 8 KiB of metadata that clients accept
CODES: dict[int, StatusCode] = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.CONFLICT: StatusCode.ALREADY_EXISTS,
    HTTPStatus.GONE: StatusCode.OUT_OF_RANGE,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    CLIENT_CLOSED_REQUEST: StatusCode.CANCELLED,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}


def status_of(error: RequestError) -> tuple[StatusCode, str]:
    return CODES.get(error.status, StatusCode.INTERNAL), error.message[:MESSAGE_LENGTH]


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


def parse_request(
    request: GenerateRequest, *, stream: bool
) -> tuple[Chat | Sequence[Prompt], Options]:
    options = Options.parse(plain(request.options) | {"model": request.model, "stream": stream})
    match request.WhichOneof("input"):
        case "text":
            return [request.text], options
        case "token_ids":
            return [list(request.token_ids.ids)], options
        case "chat":
            return Chat.parse(plain(request.chat)), options
    raise RequestError("set one of text, token_ids and chat", "input")


class Answer:
    """Writes one call's messages."""

    def __init__(self, call: Call) -> None:
        self._call, self._opened = call, False
        self.usage = Usage(call)

    def message(self, deltas: Iterable[Delta]) -> GenerateResponse:
        shown, usage = self._call.presentation, self.usage
        response = GenerateResponse(request_id=shown.request_id, model=shown.model_name)
        for delta in deltas:
            usage.add(delta)
            choice = response.choices.add(
                index=delta.index,
                text=delta.text,
                token_ids=delta.token_ids,
                finish_reason=delta.finish_reason or "",
            )
            if isinstance(delta.stop_reason, str):
                choice.stop_string = delta.stop_reason
            elif delta.stop_reason is not None:
                choice.stop_token_id = delta.stop_reason
        response.usage.prompt_tokens = usage.prompt_tokens
        response.usage.completion_tokens = usage.completion_tokens
        response.usage.cached_tokens = usage.cached_tokens
        if shown.with_token_ids and not self._opened:
            response.prompt_token_ids.extend(self._call.prompts[0])
        self._opened = True
        return response


async def responses(stream: Stream, seen: int = 0) -> AsyncGenerator[GenerateResponse, None]:
    """A resumable stream's event id is its count of deltas; the first `seen` are left out."""
    answer, count = Answer(stream.call), 0
    if stream.id:
        opening = answer.message([])
        opening.stream_id, opening.event_id = stream.id, seen
        yield opening
    async for deltas in stream:
        old = max(0, seen - count)
        count += len(deltas)
        for delta in deltas[:old]:
            answer.usage.add(delta)
        if new := deltas[old:]:
            response = answer.message(new)
            response.event_id = count if stream.id else 0
            yield response
