"""Deltas as OpenAI chunks, and joined deltas as OpenAI responses."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import orjson

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.choice import Delta
from tailrace_gateway.frontend.usage import Usage
from tailrace_shared.errors import RequestError

Json = dict[str, Any]
ERROR_TYPES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "BadRequestError",
    HTTPStatus.NOT_FOUND: "NotFoundError",
    HTTPStatus.GONE: "ExpiredError",
    HTTPStatus.SERVICE_UNAVAILABLE: "ServiceUnavailableError",
    HTTPStatus.GATEWAY_TIMEOUT: "TimeoutError",
}


def one_line(content: Json) -> bytes:
    """JSON without the characters that some clients, httpx among them, take for line ends."""
    line = orjson.dumps(content)
    if not line.isascii():
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line


def error_body(error: RequestError) -> Json:
    fallback = "BadRequestError" if error.status < 500 else "InternalServerError"
    kind = ERROR_TYPES.get(error.status, fallback)
    return {
        "error": {
            "message": error.message,
            "type": kind,
            "param": error.param,
            "code": error.status,
        }
    }


class Answer:
    """Writes one call's response, either as `opening`, `chunk`s and `closing`, or `whole`."""

    def __init__(self, call: Call) -> None:
        shown = call.presentation
        self._call, self._is_chat, self._with_ids = call, shown.is_chat, shown.with_token_ids
        self._final_usage, self._running_usage = shown.final_usage, shown.running_usage
        self._usage = Usage(call)
        self._unopened = set(range(len(call.requests)))
        self._head: Json = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{shown.request_id}",
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "created": shown.created,
            "model": shown.model_name,
        }

    def opening(self) -> list[Json]:
        if not self._is_chat:
            return []
        role = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        chunks = [self._envelope({"index": i, **role}) for i in range(len(self._call.requests))]
        if self._with_ids:
            chunks[0]["prompt_token_ids"] = self._call.prompts[0]
        return chunks

    def chunks(self, deltas: Iterable[Delta]) -> list[Json]:
        chunks = []
        for delta in deltas:
            self._usage.add(delta)
            if delta.text or delta.finish_reason or self._with_ids:
                content = (
                    {"delta": {"content": delta.text}} if self._is_chat else {"text": delta.text}
                )
                chunks.append(self._envelope(self._choice(delta, content)))
        return chunks

    def closing(self) -> list[Json]:
        return (
            [{**self._head, "choices": [], "usage": self._usage_json()}]
            if self._final_usage
            else []
        )

    def whole(self, wholes: Iterable[Delta]) -> Json:
        choices = []
        for whole in wholes:
            self._usage.add(whole)
            message = {"message": {"role": "assistant", "content": whole.text}}
            choices.append(self._choice(whole, message if self._is_chat else {"text": whole.text}))
        response = {**self._head, "choices": choices, "usage": self._usage_json()}
        if self._is_chat:
            response["object"] = "chat.completion"
            if self._with_ids:
                response["prompt_token_ids"] = self._call.prompts[0]
        return response

    def _choice(self, delta: Delta, content: Json) -> Json:
        choice = {
            "index": delta.index,
            **content,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
            if not self._is_chat and delta.index in self._unopened:
                self._unopened.remove(delta.index)
                choice["prompt_token_ids"] = self._call.prompts[delta.index // self._call.n]
        return choice

    def _envelope(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage_json()
        return chunk

    def _usage_json(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
