"""JSON and text, which need no registry. Every format turns bytes into JSON-like values."""

import base64
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import orjson

from tailrace_gateway.apis.encoding import BYTE_ORDER_MARK


def load_json(raw: bytes) -> Any:
    return orjson.loads(raw.removeprefix(BYTE_ORDER_MARK))


def dump_json(value: Any) -> bytes:
    """Avro's times, decimals and bytes become strings."""
    return orjson.dumps(value, default=as_json_string, option=orjson.OPT_UTC_Z)


def as_json_string(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return format(value, "f")
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def read_instant(text: str) -> datetime:
    """A time with no zone is in UTC, so that gateways in two zones agree."""
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def load_text(raw: bytes) -> str:
    return raw.decode("utf-8-sig")


def dump_text(value: Any) -> bytes:
    return value.encode() if isinstance(value, str) else dump_json(value)
