"""Deltas and errors in inference.proto's terms."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import asdict
from http import HTTPStatus

from grpc import StatusCode

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.limits.budget import Claim
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.usage import Usage
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST, Stream
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.inference_pb2 import GenerateResponse

MESSAGE_LENGTH = 600  # escaped, it must fit the 8 KiB of metadata that clients accept
CODES: dict[int, StatusCode] = {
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
    return CODES.get(error.status, StatusCode.INTERNAL), error.message[:MESSAGE_LENGTH]


class Answer:
    """Writes one call's messages."""

    def __init__(self, call: Call) -> None:
        self._call, self._opened = call, False
        self.usage, self._begun = Usage(call), set[int]()

    def skip(self, delta: Delta) -> None:
        self.usage.add(delta)
        self._begun.add(delta.index)

    def message(self, deltas: Iterable[Delta]) -> GenerateResponse:
        shown, usage = self._call.presentation, self.usage
        response = GenerateResponse(request_id=shown.request_id, model=shown.model_name)
        for delta in deltas:
            echo = shown.echoes[0] if shown.echoes and delta.index not in self._begun else ""
            self.skip(delta)
            choice = response.choices.add(
                index=delta.index,
                text=echo + delta.text,
                reasoning=delta.reasoning,
                tool_calls=map(asdict, delta.tool_calls),
                logprobs=delta.scores,
                prompt_logprobs=delta.prompt_scores,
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


async def responses(
    stream: Stream, claim: Claim, seen: int = 0
) -> AsyncGenerator[GenerateResponse, None]:
    """A resumable stream's event id is its count of deltas; the first `seen` are left out."""
    answer, count = Answer(stream.call), 0
    if stream.id:
        opening = answer.message([])
        opening.stream_id, opening.event_id = stream.id, seen
        yield opening
    async for deltas in claim.read(stream):
        old = max(0, seen - count)
        count += len(deltas)
        for delta in deltas[:old]:
            answer.skip(delta)
        if new := deltas[old:]:
            response = answer.message(new)
            response.event_id = count if stream.id else 0
            yield response
