"""Rules for a tool's arguments in the syntaxes that are not JSON."""

import json
import re
from collections.abc import Callable
from typing import Any

from tailrace_gateway.frontend.formats.calls import GEMMA_QUOTE, NAME, ArgumentTags, CallForm
from tailrace_gateway.frontend.formats.parameters import NOTES, Schema, alternatives, listed_values
from tailrace_gateway.frontend.formats.writing import as_json, write_gemma
from tailrace_gateway.frontend.grammars.lark import Rules, quote

DEFINITIONS = "$defs", "definitions"
OBJECT_KEYWORDS = NOTES | {*DEFINITIONS, "additionalProperties", "properties", "required", "type"}
STRING_KEYWORDS = NOTES | {"maxLength", "minLength", "type"}
LIST_KEYWORDS = NOTES | {"items", "type"}
PLAIN_KEY = re.compile(r"[\w.-]{1,256}")
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
# Past these limits Gemma's values are written as JSON, since references may go on for ever.
MAX_DEPTH = 6
MAX_RULES = 2000


class InexpressibleError(Exception):
    """The syntax has no way to enforce the schema, so the call must be plain JSON."""


class ArgumentRules:
    def __init__(self, rules: Rules, schema: Schema) -> None:
        self._rules = rules
        self._root = schema

    def in_form(self, form: CallForm) -> str:
        if form.syntax in ("envelope", "json"):
            return self._rules.json(self._root)
        if form.syntax == "template" or OTHER_REFERENCE.search(json.dumps(self._root)):
            raise InexpressibleError
        tags = form.tags
        if tags:
            return self._members(self._root, lambda key, value: self._tagged(tags, key, value), "")
        if form.syntax == "python":
            return f'"(" {self._members(self._root, self._keyword, ", ")} ")"'
        return self._gemma_object(self._root, depth=0)

    def _members(
        self,
        schema: Schema,
        member: Callable[[str, Any], str],
        separator: str,
        *,
        sorts: bool = False,
    ) -> str:
        """The listed properties in order, of which those that are not required may be left out."""
        properties = schema.get("properties")
        required = schema.get("required", [])
        if not (
            schema.keys() <= OBJECT_KEYWORDS
            and isinstance(properties, dict)
            and isinstance(required, list)
            and (properties or schema.get("additionalProperties") is False)
            and all(map(PLAIN_KEY.fullmatch, properties))
            and all(isinstance(key, str) and key in properties for key in required)
        ):
            raise InexpressibleError
        rules = self._rules
        # From the last property back: all from this one on, with nothing before them, or with some.
        first = '""'
        later = '""'
        for key in reversed(sorted(properties) if sorts else list(properties)):
            own = f"{rules.add(member(key, properties[key]))} {later}"
            separated = f"{quote(separator)} {own}"
            is_required = key in required
            first = rules.add(own if is_required else f"{own} | {first}")
            later = rules.add(separated if is_required else f"{separated} | {later}")
        return first

    def _json(self, schema: Any) -> str:
        if schema is False:
            raise InexpressibleError
        schema = schema if isinstance(schema, dict) else {}
        if "$ref" in json.dumps(schema):
            schema = schema | {key: self._root[key] for key in DEFINITIONS if key in self._root}
        return self._rules.json(schema)

    def _json_or_python(self, schema: Schema) -> str:
        is_boolean = schema.get("type") == "boolean" and schema.keys() <= NOTES | {"type"}
        return self._json(schema) + (' | "True" | "False"' if is_boolean else "")

    def _keyword(self, key: str, schema: Any) -> str:
        values = map(self._json_or_python, self._alternatives(schema))
        return f"{quote(f'{key}=')} ({' | '.join(values)})"

    def _tagged(self, tags: ArgumentTags, key: str, schema: Any) -> str:
        rules = self._rules
        end = tags.padding + tags.tail
        values = []
        for each in self._alternatives(schema):
            listed = plainly_listed(each)
            repeat = string_repeat(each)
            if listed:
                texts = [value if isinstance(value, str) else as_json(value) for value in listed]
                values += [f"{quote(text)} {rules.literal(end)}" for text in texts]
            elif repeat:
                values.append(rules.text_until(end, repeat))
            elif each.get("type", "string") == "string" and each.keys() - NOTES:
                raise InexpressibleError  # A string with no quotes is beyond the JSON compiler.
            elif "type" in each:
                values.append(f"({self._json_or_python(each)}) {rules.literal(end)}")
            else:
                values.append(rules.text_until(end))
        head = rules.literal(tags.head.replace(NAME, key) + tags.padding)
        return f"{head} ({' | '.join(values)}) {rules.literal(tags.separator)}"

    def _gemma_object(self, schema: Schema, depth: int) -> str:
        def member(key: str, value: Any) -> str:
            return f"{quote(f'{key}:')} {self._gemma_value(value, depth + 1)}"

        return f'"{{" {self._members(schema, member, ",", sorts=True)} "}}"'

    def _gemma_value(self, schema: Any, depth: int) -> str:
        variants = [self._gemma_variant(each, depth) for each in self._alternatives(schema)]
        return self._rules.add(" | ".join(variants))

    def _gemma_variant(self, schema: Schema, depth: int) -> str:
        """The parser reads JSON here too, so that serves for whatever the notation cannot do."""
        rules = self._rules
        listed = plainly_listed(schema)
        repeat = string_repeat(schema)
        if listed:
            return " | ".join(rules.literal(write_gemma(value)) for value in listed)
        if repeat:
            return f"{rules.literal(GEMMA_QUOTE)} {rules.text_until(GEMMA_QUOTE, repeat)}"
        if depth > MAX_DEPTH or len(rules) > MAX_RULES:
            return self._json(schema)
        if schema.get("type") == "array" and schema.keys() <= LIST_KEYWORDS:
            item = self._gemma_value(schema.get("items", {}), depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        try:
            if schema.get("type") == "object":
                return self._gemma_object(schema, depth)
        except InexpressibleError:
            pass
        return self._json(schema)

    def _alternatives(self, schema: Any) -> list[Schema]:
        if not isinstance(schema, dict) and schema is not True:
            raise InexpressibleError
        return alternatives(schema, self._root)


def plainly_listed(schema: Schema) -> list[Any]:
    """Return the values of an enum or a const, if the schema asks for nothing else."""
    if not schema.keys() <= NOTES | {"const", "enum", "type"}:
        return []
    values = listed_values(schema) or []
    declared = schema.get("type")
    if declared:
        return [each for each in values if isinstance(each, str) and declared == "string"]
    return values


def string_repeat(schema: Schema) -> str:
    """Return how many characters a string may have, if the schema asks for nothing else."""
    least = schema.get("minLength", 0)
    most = schema.get("maxLength", "")
    is_plain = schema.get("type") == "string" and schema.keys() <= STRING_KEYWORDS
    if is_plain and isinstance(least, int) and (most == "" or isinstance(most, int)):
        return f"{{{least},{most}}}"
    return ""
