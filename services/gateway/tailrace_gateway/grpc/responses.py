"""Writes deltas and errors as inference.proto's messages and gRPC's statuses."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import asdict
from http import HTTPStatus

from grpc import StatusCode

from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.limits.budget import Claim
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.usage import Usage
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST, Stream
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import inference_pb2 as pb

MAX_DETAILS_LENGTH = 600  # Once escaped, it must fit the 8 KiB of metadata that clients accept.
STATUS_CODES: dict[int, StatusCode] = {
    HTTPStatus.BAD_REQUEST: StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: StatusCode.ALREADY_EXISTS,
    HTTPStatus.GONE: StatusCode.OUT_OF_RANGE,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.TOO_MANY_REQUESTS: StatusCode.RESOURCE_EXHAUSTED,
    CLIENT_CLOSED_REQUEST: StatusCode.CANCELLED,
    HTTPStatus.SERVICE_UNAVAILABLE: StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}


def status_of(error: RequestError) -> tuple[StatusCode, str]:
    return STATUS_CODES.get(error.status, StatusCode.INTERNAL), error.message[:MAX_DETAILS_LENGTH]


def write_usage(message: pb.Usage, usage: Usage) -> None:
    message.prompt_tokens = usage.prompt_tokens
    message.completion_tokens = usage.completion_tokens
    message.cached_tokens = usage.cached_tokens


class GenerateWriter(ResponseWriter[pb.GenerateResponse]):
    """One message holds any number of deltas, so event ids count deltas and not messages."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._is_first_message = True
        self._begun_choices: set[int] = set()

    def whole(self, choices: Sequence[Delta]) -> pb.GenerateResponse:
        return self.message(choices)

    def chunks(self, deltas: Sequence[Delta]) -> list[pb.GenerateResponse]:
        return [self.message(deltas)] if deltas else []

    def count(self, delta: Delta) -> None:
        """Take note of a delta without writing it."""
        self.usage.add(delta)
        self._begun_choices.add(delta.index)

    def message(self, deltas: Sequence[Delta]) -> pb.GenerateResponse:
        options = self.options
        response = pb.GenerateResponse(request_id=options.request_id, model=options.model_name)
        for delta in deltas:
            text, reasoning, tool_calls = delta.by_kind()
            if options.echoes and delta.index not in self._begun_choices:
                text = options.echoes[0] + text
            self.count(delta)
            choice = response.choices.add(
                index=delta.index,
                text=text,
                reasoning=reasoning,
                tool_calls=map(asdict, tool_calls),
                logprobs=delta.scores,
                prompt_logprobs=delta.prompt_scores,
                token_ids=delta.token_ids,
                finish_reason=delta.finish_reason or "",
            )
            if isinstance(delta.stop_reason, str):
                choice.stop_string = delta.stop_reason
            elif delta.stop_reason is not None:
                choice.stop_token_id = delta.stop_reason
        write_usage(response.usage, self.usage)
        if options.with_token_ids and self._is_first_message:
            response.prompt_token_ids.extend(self.call.prompts[0])
        self._is_first_message = False
        return response


def pooling_usage(call: Call) -> pb.Usage:
    return pb.Usage(prompt_tokens=call.num_prompt_tokens)


async def stream_responses(
    stream: Stream, claim: Claim, *, last_event_id: int = 0
) -> AsyncGenerator[pb.GenerateResponse, None]:
    """Yield a stream's messages. The client already has the first `last_event_id` deltas."""
    writer = GenerateWriter(stream.call)
    if stream.id:
        opening = writer.message([])
        opening.stream_id = stream.id
        opening.event_id = last_event_id
        yield opening
    num_deltas = 0
    async for deltas in claim.read(stream):
        num_old = max(0, last_event_id - num_deltas)
        num_deltas += len(deltas)
        for delta in deltas[:num_old]:
            writer.count(delta)
        for response in writer.chunks(deltas[num_old:]):
            if stream.id:
                response.event_id = num_deltas
            yield response
