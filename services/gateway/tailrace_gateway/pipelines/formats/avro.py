"""Avro, through fastavro."""

import base64
import contextlib
import io
import json
from collections.abc import Callable, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

import fastavro
from fastavro.validation import validate

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.pipelines.formats import constraints
from tailrace_gateway.pipelines.formats.codec import SchemaText
from tailrace_gateway.pipelines.formats.constraints import DATE, TIME, text_like
from tailrace_gateway.pipelines.formats.plain import as_json_string, read_instant

PRIMITIVES = {
    "null": constraints.NULL,
    "boolean": constraints.BOOLEAN,
    "int": constraints.integer(32),
    "long": constraints.integer(64),
    "float": constraints.NUMBER,
    "double": constraints.NUMBER,
    "string": constraints.STRING,
    "bytes": constraints.base64_text(),
}


# For each logical type: its pattern as a string in JSON, and how that string is read.
LOGICAL_TYPES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "date": (DATE, date.fromisoformat),
    "time-millis": (TIME, time.fromisoformat),
    "time-micros": (TIME, time.fromisoformat),
    "timestamp-millis": (f"{DATE}T{TIME}Z", read_instant),
    "timestamp-micros": (f"{DATE}T{TIME}Z", read_instant),
    "local-timestamp-millis": (f"{DATE}T{TIME}", datetime.fromisoformat),
    "local-timestamp-micros": (f"{DATE}T{TIME}", datetime.fromisoformat),
    "uuid": (constraints.UUID, lambda text: str(UUID(text))),
}


class AvroCodec:
    """It is its own Encoder."""

    message_indexes = None

    def __init__(self, schema: SchemaText) -> None:
        self._named: dict[str, Any] = {}
        for text in schema.references.values():
            fastavro.parse_schema(json.loads(text), self._named)
        self._schema = fastavro.parse_schema(json.loads(schema.text), self._named)

    def decode(self, payload: bytes, message_indexes: Sequence[int] | None) -> Any:
        return fastavro.schemaless_reader(io.BytesIO(payload), self._schema)

    def encoder(self, message: str | None) -> Self:
        return self

    def constraint(self) -> Json:
        definitions = {name: self._describe(each) for name, each in self._named.items()}
        return self._describe(self._resolve(self._schema)) | {"$defs": definitions}

    def required_fields(self) -> set[str]:
        return {
            field["name"]
            for field in self._resolve(self._schema)["fields"]
            if "default" not in field and not self._accepts(None, field["type"])
        }

    def encode(self, value: Json) -> bytes:
        converted = self._convert(value, self._schema)
        validate(converted, self._schema)  # The writer alone would take any value for a boolean.
        buffer = io.BytesIO()
        fastavro.schemaless_writer(buffer, self._schema, converted)
        return buffer.getvalue()

    def _resolve(self, schema: Any) -> Json:
        """Every form of a type but a union, as an object."""
        if isinstance(schema, str):
            return dict(self._named.get(schema, {"type": schema}))
        return {"type": "union", "branches": schema} if isinstance(schema, list) else dict(schema)

    def _describe(self, schema: Any) -> Json:
        if isinstance(schema, str) and schema in self._named:
            return constraints.reference(schema)
        schema = self._resolve(schema)
        logical_type = schema.get("logicalType")
        if logical_type in LOGICAL_TYPES:
            pattern, _ = LOGICAL_TYPES[logical_type]
            return text_like(pattern)
        if logical_type == "decimal":
            return constraints.decimal_text(schema["precision"], schema.get("scale", 0))
        match schema["type"]:
            case "union":
                return {"anyOf": [self._describe(each) for each in schema["branches"]]}
            case "record" | "error":
                fields = schema["fields"]
                return constraints.record({f["name"]: self._describe(f["type"]) for f in fields})
            case "enum":
                return {"enum": schema["symbols"]}
            case "array":
                return {"type": "array", "items": self._describe(schema["items"])}
            case "map":
                return {"type": "object", "additionalProperties": self._describe(schema["values"])}
            case "fixed":
                return constraints.base64_text(schema["size"])
        return PRIMITIVES[schema["type"]]

    def _convert(self, value: Any, schema: Any) -> Any:
        """Read the strings that stand for other types in JSON. Leave what does not fit as it is."""
        schema = self._resolve(schema)
        kind = schema["type"]
        if kind == "union":
            return self._convert_for_union(value, schema["branches"])
        if kind in ("record", "error") and isinstance(value, dict):
            types = {field["name"]: field["type"] for field in schema["fields"]}
            unknown = value.keys() - types.keys()
            if unknown:
                raise ValueError(f"{schema['name']} has no field {min(unknown)}")
            return {name: self._convert(each, types[name]) for name, each in value.items()}
        if kind == "array" and isinstance(value, list):
            return [self._convert(each, schema["items"]) for each in value]
        if kind == "map" and isinstance(value, dict):
            return {key: self._convert(each, schema["values"]) for key, each in value.items()}
        return convert_scalar(value, schema)

    def _convert_for_union(self, value: Any, branches: list[Any]) -> Any:
        for branch in branches:
            with contextlib.suppress(ValueError, ArithmeticError):
                converted = self._convert(value, branch)
                if self._accepts(converted, branch):
                    return converted
        return value

    def _accepts(self, value: Any, schema: Any) -> bool:
        """fastavro finds named types only in a whole parsed schema, so this makes one."""
        field = {"name": "value", "type": schema}
        holder = {"type": "record", "name": "Holder", "fields": [field]}
        parsed = holder | {"__fastavro_parsed": True, "__named_schemas": self._named}
        return validate({"value": value}, parsed, raise_errors=False)


def convert_scalar(value: Any, schema: Json) -> Any:
    kind = schema["type"]
    logical_type = schema.get("logicalType")
    if logical_type == "decimal" and type(value) in (str, int, float):
        return Decimal(str(value))
    if logical_type in LOGICAL_TYPES and isinstance(value, str):
        _, read = LOGICAL_TYPES[logical_type]
        return read(value)
    if kind in ("bytes", "fixed") and isinstance(value, str):
        return base64.b64decode(value, validate=True)
    if kind == "string" and isinstance(value, Decimal | UUID):
        return as_json_string(value) if isinstance(value, Decimal) else str(value)
    return value
