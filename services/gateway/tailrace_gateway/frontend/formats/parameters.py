"""Reads from a tool's schema what kinds of value each of its parameters takes."""

from typing import Any

Schema = dict[str, Any]
# By parameter, the names of its JSON types. One that may have any type is left out.
ParameterTypes = dict[str, tuple[str, ...]]

MAX_SCHEMAS_PER_VALUE = 64  # References can make a small schema very large, or endless.
TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
NOTES = frozenset(
    ["$comment", "$schema", "default", "deprecated", "description", "examples", "title"]
)


def parameter_types(schema: Schema | None) -> ParameterTypes:
    found: ParameterTypes = {}
    for variant in alternatives(schema, schema or {}):
        properties = variant.get("properties")
        if not isinstance(properties, dict):
            continue
        for name, own in properties.items():
            all_types = [types_of(each) for each in alternatives(own, schema or {})]
            if all(all_types):
                found[name] = tuple(sorted(set(found.get(name, ())).union(*all_types)))
    return found


def types_of(schema: Schema) -> set[str]:
    """Return those of one of `alternatives`, or none if it may have any."""
    values = listed_values(schema)
    if values is not None:
        return {TYPE_NAMES[type(value)] for value in values}
    declared = schema.get("type")
    return {str(declared)} if declared in TYPE_NAMES.values() else set()


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Split a schema at its unions and follow its references. A value must match one result."""
    found = []
    waiting = [schema]
    for _ in range(MAX_SCHEMAS_PER_VALUE):
        current = waiting.pop()
        parts = split(current, root) if isinstance(current, dict) else [{}]
        if parts:
            waiting += reversed(parts)
        else:
            found.append(current)
        if not waiting:
            return found
    return [schema]


def split(schema: Schema, root: Schema) -> list[Any]:
    """Return the schemas of which this is just the union, or none if it is more than that."""
    declared = schema.get("type")
    if isinstance(declared, list):
        return [schema | {"type": each} for each in declared]
    keywords = schema.keys() - NOTES - {"$defs", "definitions"}
    if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
        return schema["anyOf"]
    if keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
        return schema["allOf"]
    if keywords == {"$ref"}:
        folder, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
        definitions = root.get(folder)
        if isinstance(definitions, dict) and name in definitions:
            return [definitions[name]]
    return []
