"""Reads and writes JSON, for every API."""

from collections.abc import Iterable
from typing import Any

import orjson

from tailrace_shared.errors import RequestError

Json = dict[str, Any]

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# JSON allows these unescaped, but some clients, httpx among them, split lines at them.
UNICODE_LINE_ENDS = "\x85\u2028\u2029"


def parse_json(raw: bytes) -> Any:
    try:
        return orjson.loads(raw.removeprefix(BYTE_ORDER_MARK))
    except orjson.JSONDecodeError as error:
        raise RequestError(f"the request is not valid JSON: {error}") from None


def one_line(content: Json) -> bytes:
    """Encode JSON so that every client reads it as a single line."""
    line = orjson.dumps(content)
    if not line.isascii():
        for character in UNICODE_LINE_ENDS:
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line


def encode_named_event(event: Json) -> bytes:
    """A server-sent event that is named for its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), one_line(event))


def json_array(items: Iterable[object]) -> orjson.Fragment:
    """Encode each item as it is made, since Python objects take several times JSON's memory."""
    text = bytearray(b"[")
    for item in items:
        if len(text) > 1:
            text += b","
        text += orjson.dumps(item)
    text += b"]"
    return orjson.Fragment(bytes(text))
