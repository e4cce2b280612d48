"""Rewrites a JSON schema that llguidance refuses into one that it can enforce.

Where it can, a rewrite allows only instances of the original. A keyword that has no such rewrite is
left out, unless the schema is strict.
"""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from tailrace_gateway.frontend.grammars.check import find_problem

Schema = dict[str, Any]

# The keywords whose values are schemas: by name, or else one or a list of them.
NAMED_SUBSCHEMAS = "$defs", "definitions", "patternProperties", "properties"
SUBSCHEMAS = (
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
)
UNENFORCEABLE = (
    "$dynamicRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "else",
    "if",
    "maxContains",
    "minContains",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
)
NOTES = {"$comment", "default", "description", "examples", "title"}


def adapt_schema(schema: Schema, *, strict: bool) -> Schema:
    """Raise ValueError if the result still cannot be enforced. It may take seconds."""
    try:
        return SchemaAdapter(schema, strict=strict).adapt()
    except (AttributeError, TypeError):
        # A keyword has a value of the wrong type, which llguidance words better.
        raise ValueError(problem_of(json.dumps(schema)) or "it is not a JSON schema") from None


class SchemaAdapter:
    def __init__(self, schema: Schema, *, strict: bool) -> None:
        self._root = copy.deepcopy(schema)
        self._strict = strict
        self._problem = functools.cache(problem_of)
        self._untagged_unions: list[str] = []

    def adapt(self) -> Schema:
        for place, node in list(walk(self._root, "#")):
            self._rewrite(node, place)
            for keyword in self._unenforceable(node):
                if self._strict:
                    raise cannot_enforce(keyword, place)
                leave_out(node, keyword)
        problem = problem_of(json.dumps(self._root))
        if problem.startswith("oneOf") and self._untagged_unions:
            raise cannot_enforce("oneOf", " or ".join(self._untagged_unions))
        if problem:
            raise ValueError(problem)
        return self._root

    def _rewrite(self, node: Schema, place: str) -> None:
        if "format" in node and not self._can_enforce(type="string", format=node["format"]):
            del node["format"]  # By the specification, a format that is not known is only a note.
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        if node.get("not") in ({}, True):  # This is how zod says that nothing is allowed.
            node.clear()
            node["allOf"] = [False]
        if "propertyNames" in node:
            self._rewrite_property_names(node)
        if isinstance(node.get("oneOf"), list):
            self._rewrite_one_of(node, place)

    def _unenforceable(self, node: Schema) -> Iterator[str]:
        yield from (keyword for keyword in UNENFORCEABLE if keyword in node)
        if "pattern" in node and not self._can_enforce(type="string", pattern=node["pattern"]):
            yield "pattern"
        for keyword in "patternProperties", "minProperties", "maxProperties":
            if keyword in node and not self._can_enforce(**object_outline(node, keyword)):
                yield keyword

    def _rewrite_property_names(self, node: Schema) -> None:
        if node["propertyNames"] is False:
            return
        names = self._resolve(node["propertyNames"])
        rules = {key: value for key, value in names.items() if key not in NOTES}
        if rules.get("type") == "string":
            del rules["type"]
        if "format" in rules and not self._can_enforce(type="string", format=rules["format"]):
            del rules["format"]
        values = node.get("additionalProperties", True)
        listed = listed_values(rules)
        if rules:
            if node.keys() & {"properties", "patternProperties"} or len(rules) > 1:
                return
            if listed:
                shared = self._share(values)
                node["properties"] = {name: shared for name in listed if isinstance(name, str)}
            elif "pattern" in rules and self._can_enforce(type="string", **rules):
                node["patternProperties"] = {rules["pattern"]: values}
            else:
                return
            node["additionalProperties"] = False
        del node["propertyNames"]

    def _rewrite_one_of(self, node: Schema, place: str) -> None:
        """Variants that must each state a tag of their own cannot overlap, so any one will do."""
        node.pop("discriminator", None)  # llguidance refuses any keyword beside a recursive union
        variants = [self._resolve(each) for each in node["oneOf"]]
        tag = self._find_tag(variants)
        if tag is not None:
            for variant in variants:
                variant.setdefault("type", "object")
                variant["required"] = list(dict.fromkeys([tag, *variant.get("required", ())]))
        elif self._strict:
            self._untagged_unions.append(place)  # llguidance may find that they cannot overlap
            return
        union = node.pop("oneOf")
        if "anyOf" in node:
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": union}]
        else:
            node["anyOf"] = union

    def _find_tag(self, variants: list[Schema]) -> str | None:
        """Return a property for which each variant lists values, and no two list the same."""
        all_properties = [variant.get("properties", {}) for variant in variants]
        for name in all_properties[0] if variants else ():
            tags: list[str] = []
            for properties in all_properties:
                values = listed_values(self._resolve(properties.get(name)))
                if not values:
                    break
                tags += map(json.dumps, values)
            else:
                if len(set(tags)) == len(tags):
                    return str(name)
        return None

    def _resolve(self, schema: Any) -> Schema:
        """Follow a reference within the document. What is not an object counts as an empty one."""
        if isinstance(schema, dict) and str(schema.get("$ref")).startswith("#/"):
            target = self._root
            with contextlib.suppress(KeyError, TypeError):  # llguidance will report it
                for step in unquote(schema["$ref"]).split("/")[1:]:
                    target = target[step.replace("~1", "/").replace("~0", "~")]
                schema = target
        return schema if isinstance(schema, dict) else {}

    def _share(self, schema: Any) -> Schema:
        """Return a reference to it. Copies of nested schemas would grow exponentially."""
        definitions = self._root.setdefault("$defs", {})
        name = f"tailrace-shared-{len(definitions)}"
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def _can_enforce(self, **schema: Any) -> bool:
        return not self._problem(json.dumps(schema))


def problem_of(schema: str) -> str:
    return find_problem(LLMatcher.grammar_from_json_schema(schema))


def cannot_enforce(keyword: str, place: str) -> ValueError:
    return ValueError(f"{keyword} at {place} cannot be enforced: remove it, or turn strict off")


def walk(node: Any, place: str) -> Iterator[tuple[str, Schema]]:
    """Yield each schema with its JSON pointer. Constants, defaults and examples are not schemas."""
    if isinstance(node, list):
        for index, each in enumerate(node):
            yield from walk(each, f"{place}/{index}")
    elif isinstance(node, dict):
        yield place, node
        for keyword in SUBSCHEMAS:
            yield from walk(node.get(keyword), f"{place}/{keyword}")
        for keyword in NAMED_SUBSCHEMAS:
            for name, each in node.get(keyword, {}).items():
                yield from walk(each, f"{place}/{keyword}/{name}")


def listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def object_outline(node: Schema, keyword: str) -> Schema:
    """Return an object's schema with one of its keywords, and with no rule for any value."""
    outline = {
        "type": "object",
        "properties": dict.fromkeys(node.get("properties", ()), True),
        "required": node.get("required", []),
        "additionalProperties": node.get("additionalProperties") is not False,
        keyword: node[keyword],
    }
    if "patternProperties" in node:
        outline["patternProperties"] = dict.fromkeys(node["patternProperties"], True)
    return outline


def leave_out(node: Schema, keyword: str) -> None:
    """The keys that a pattern allowed must stay allowed, with values of its kind."""
    removed = node.pop(keyword)
    if keyword == "patternProperties":
        others = node.get("additionalProperties", True)
        node["additionalProperties"] = {"anyOf": [*removed.values(), others]}
