"""Protobuf messages, as objects whose fields have the names that their schema gives them."""

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.pipelines.formats import constraints
from tailrace_gateway.pipelines.formats.codec import SchemaText
from tailrace_gateway.pipelines.formats.constraints import DATE, NULL, TIME, integer, text_like
from tailrace_gateway.pipelines.formats.plain import dump_json, load_json
from tailrace_gateway.pipelines.formats.proto_files import load_file

WRAPPERS_FILE = "google/protobuf/wrappers.proto"
SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: constraints.BOOLEAN,
    FieldDescriptor.CPPTYPE_DOUBLE: constraints.NUMBER,
    FieldDescriptor.CPPTYPE_FLOAT: constraints.NUMBER,
    FieldDescriptor.CPPTYPE_INT32: integer(32),
    FieldDescriptor.CPPTYPE_INT64: integer(64),
    FieldDescriptor.CPPTYPE_STRING: constraints.STRING,
    FieldDescriptor.CPPTYPE_UINT32: integer(32, signed=False),
    FieldDescriptor.CPPTYPE_UINT64: integer(64, signed=False),
}
# The messages that have a form of their own in JSON.
WELL_KNOWN: dict[str, Json] = {
    "google.protobuf.Any": constraints.record({}),
    "google.protobuf.Duration": text_like("-?[0-9]{1,9}s"),
    "google.protobuf.FieldMask": text_like("[a-z]+(,[a-z]+)*"),
    "google.protobuf.ListValue": {"type": "array"},
    "google.protobuf.Struct": {"type": "object"},
    "google.protobuf.Timestamp": text_like(f"{DATE}T{TIME}Z"),
    "google.protobuf.Value": {},
}


class ProtobufCodec:
    def __init__(self, schema: SchemaText) -> None:
        file, self._pool = load_file(schema)
        self._names = dict(messages_in(file.message_type, file.package, ()))

    def decode(self, payload: bytes, message_indexes: Sequence[int] | None) -> Any:
        name = self._names.get(tuple(message_indexes or ()))
        if not name:
            raise ValueError(f"its schema has no message at {message_indexes}")
        message_class = GetMessageClass(self._pool.FindMessageTypeByName(name))
        return read_message(message_class.FromString(payload))

    def encoder(self, message: str | None) -> "ProtobufEncoder":
        """The default is the file's first message."""
        for indexes, name in self._names.items():
            if message is None or f".{name}".endswith(f".{message}"):
                return ProtobufEncoder(self._pool.FindMessageTypeByName(name), list(indexes))
        raise ValueError(f"it has no message {message}, only {', '.join(self._names.values())}")


class ProtobufEncoder:
    def __init__(self, descriptor: Any, message_indexes: list[int]) -> None:
        self.message_indexes = message_indexes
        self._descriptor = descriptor
        self._class = GetMessageClass(descriptor)
        self._definitions: dict[str, Json] = {}

    def constraint(self) -> Json:
        return self._describe_message(self._descriptor) | {"$defs": self._definitions}

    def required_fields(self) -> set[str]:
        return {field.name for field in self._descriptor.fields if field.is_required}

    def encode(self, value: Json) -> bytes:
        message = json_format.ParseDict(load_json(dump_json(value)), self._class())
        return message.SerializeToString()

    def _describe_message(self, message: Any) -> Json:
        schema = constraints.record({each.name: self._describe(each) for each in message.fields})
        choices = [at_most_one(oneof) for oneof in message.oneofs if len(oneof.fields) > 1]
        return schema | {"allOf": choices} if choices else schema

    def _describe(self, field: Any) -> Json:
        if is_map(field):
            key, value = field.message_type.fields
            values = self._describe_type(value)
            if key.cpp_type == FieldDescriptor.CPPTYPE_STRING:
                return {"type": "object", "additionalProperties": values}
            is_bool = key.cpp_type == FieldDescriptor.CPPTYPE_BOOL
            keys = "^(true|false)$" if is_bool else "^(0|[1-9][0-9]{0,8})$"
            return constraints.record({}) | {"patternProperties": {keys: values}}
        schema = self._describe_type(field)
        if field.is_repeated:
            return {"type": "array", "items": schema}
        return {"anyOf": [schema, NULL]} if field.has_presence and not field.is_required else schema

    def _describe_type(self, field: Any) -> Json:
        if field.enum_type:
            return {"enum": [value.name for value in field.enum_type.values]}
        if field.type == FieldDescriptor.TYPE_BYTES:
            return constraints.base64_text()
        message = field.message_type
        if not message:
            return SCALARS[field.cpp_type]
        name = message.full_name
        if name in WELL_KNOWN:
            return WELL_KNOWN[name]
        if message.file.name == WRAPPERS_FILE:
            return self._describe_type(message.fields[0])
        if name not in self._definitions:
            self._definitions[name] = {}  # It may refer to itself.
            self._definitions[name] = self._describe_message(message)
        return constraints.reference(name)


def messages_in(
    messages: Sequence[Any], scope: str, indexes: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], str]]:
    """Each message's indexes, as a record gives them, and its full name."""
    for index, message in enumerate(messages):
        name = f"{scope}.{message.name}".lstrip(".")
        yield (*indexes, index), name
        yield from messages_in(message.nested_type, name, (*indexes, index))


def at_most_one(oneof: Any) -> Json:
    names = [field.name for field in oneof.fields]
    return {
        "anyOf": [
            {"properties": {other: NULL for other in names if other != name}} for name in names
        ]
    }


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def read_message(message: Any) -> Any:
    """Protobuf's own JSON would leave out unset fields, and make strings of 64-bit integers."""
    descriptor = message.DESCRIPTOR
    if descriptor.file.name == WRAPPERS_FILE:
        return message.value
    if descriptor.full_name in WELL_KNOWN:
        return json_format.MessageToDict(message, descriptor_pool=descriptor.file.pool)
    return {field.name: read_field(message, field) for field in descriptor.fields}


def read_field(message: Any, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)
    if is_map(field):
        _, member = field.message_type.fields
        return {key_text(key): read_value(value[key], member) for key in sorted(value)}
    if field.is_repeated:
        return [read_value(each, field) for each in value]
    return read_value(value, field)


def key_text(key: str | int | bool) -> str:
    return key if isinstance(key, str) else dump_json(key).decode()


def read_value(value: Any, field: Any) -> Any:
    if field.message_type:
        return read_message(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
