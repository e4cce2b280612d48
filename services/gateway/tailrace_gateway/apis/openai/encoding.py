"""JSON as it goes out, and errors in it."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import orjson

from tailrace_shared.errors import RequestError

Json = dict[str, Any]
ERROR_TYPES: dict[int, str] = {
    HTTPStatus.BAD_REQUEST: "BadRequestError",
    HTTPStatus.UNAUTHORIZED: "AuthenticationError",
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


def json_array(items: Iterable[object]) -> orjson.Fragment:
    """Encodes each item as it is made, since objects take several times the memory of JSON."""
    text = bytearray(b"[")
    for item in items:
        if len(text) > 1:
            text += b","
        text += orjson.dumps(item)
    text += b"]"
    return orjson.Fragment(bytes(text))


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
