"""JSON that a JSON Schema in the registry describes."""

import json
from collections.abc import Sequence
from typing import Any, Self

import jsonschema
import referencing

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.grammars.schemas import walk
from tailrace_gateway.pipelines.formats.codec import SchemaText
from tailrace_gateway.pipelines.formats.plain import dump_json, load_json

# Kafka Connect and the registry add keywords of their own, which say nothing about instances.
NOTE_PREFIXES = "connect.", "confluent:"


class JsonSchemaCodec:
    """It is its own Encoder. Only what is written is validated, since reading needs no schema."""

    message_indexes = None

    def __init__(self, schema: SchemaText) -> None:
        self._schema = bundle(schema)
        validator = jsonschema.validators.validator_for(self._schema, jsonschema.Draft7Validator)
        # With a registry of its own, the validator fetches no URL that a schema names.
        self._validator = validator(self._schema, registry=referencing.Registry())

    def decode(self, payload: bytes, message_indexes: Sequence[int] | None) -> Any:
        return load_json(payload)

    def encoder(self, message: str | None) -> Self:
        return self

    def constraint(self) -> Json:
        return self._schema

    def required_fields(self) -> set[str]:
        return set(self._schema.get("required", ()))

    def encode(self, value: Json) -> bytes:
        payload = dump_json(value)
        self._validator.validate(load_json(payload))
        return payload


def bundle(schema: SchemaText) -> Json:
    """One document, which holds the schemas that it refers to under $defs."""
    keys = {name: f"tailrace-reference-{index}" for index, name in enumerate(schema.references)}

    def load(text: str, own_root: str) -> Json:
        document: Json = json.loads(text)
        for _, node in walk(document, "#"):
            for keyword in [each for each in node if each.startswith(NOTE_PREFIXES)]:
                del node[keyword]
            if isinstance(node.get("$ref"), str):
                name, _, pointer = node["$ref"].partition("#")
                if name in keys:
                    node["$ref"] = f"#/$defs/{keys[name]}{pointer}"
                elif not name:
                    node["$ref"] = own_root + pointer
        document.pop("$id", None)
        return document

    root = load(schema.text, "#")
    for name, text in schema.references.items():
        referred = load(text, f"#/$defs/{keys[name]}")
        referred.pop("$schema", None)
        root.setdefault("$defs", {})[keys[name]] = referred
    return root
