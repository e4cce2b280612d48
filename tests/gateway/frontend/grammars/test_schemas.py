"""Schemas as pydantic, zod and MCP servers write them, against jsonschema's verdicts."""

import asyncio
import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tailrace_engine.structured.grammars import GrammarCompiler
from tailrace_shared.errors import RequestError
from tests.support.checkpoints import find
from tests.support.families import VOCAB
from tests.support.frontends import build_grammar, openai_request
from tests.support.schemas import closed

TEXT = {"type": "string"}
NUMBER = {"type": "integer"}
QUESTION = [{"role": "user", "content": "a"}]


class Size(enum.StrEnum):
    SMALL = "S"
    MEDIUM = "M"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    value: int


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def map_of(names, values=NUMBER):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


# Each has a schema, an instance that must be allowed, and one that must not be.
ENFORCED = {
    "a map of strings": (map_of(TEXT), {"a": 1}, {"a": "b"}),
    "a map of an enum": (schema_of(dict[Size, int]), {"S": 1, "M": 2}, {"L": 1}),
    "a map of a pattern": (map_of(TEXT | {"pattern": "^x-"}), {"x-a": 1}, {"a": 1}),
    "a recursive tagged union": (
        schema_of(Branch),
        {"kind": "branch", "child": {"kind": "branch", "child": {"kind": "leaf", "value": 1}}},
        {"kind": "branch", "child": {"kind": "leaf", "value": "a"}},
    ),
    "an unknown format": (schema_of(Path), "a/b", 1),
    "a known format beside one": (
        closed(a=TEXT | {"format": "binary"}, b=TEXT | {"format": "date"}),
        {"a": "x", "b": "2020-01-02"},
        {"a": "x", "b": "x"},
    ),
    "zod's never": ({"anyOf": [{"not": {}}, NUMBER]}, 1, "a"),
    "items that may repeat": ({"type": "array", "uniqueItems": False}, [1, 1], 1),
    "properties with the names of keywords": (
        closed(format=schema_of(Path), uniqueItems={"const": {"not": 1}}),
        {"format": "a", "uniqueItems": {"not": 1}},
        {"format": "a", "uniqueItems": {}},
    ),
}
# These also have the keyword that cannot be enforced.
LOOSE = {
    "uniqueItems": (schema_of(set[int]), [1, 2], ["a"]),
    "pattern": (TEXT | {"pattern": "^(?!-)", "maxLength": 2}, "ab", "abc"),
    "oneOf": ({"oneOf": [NUMBER, {"type": "number"}]}, 1.5, "a"),
    "not": (NUMBER | {"not": {"const": 3}}, 4, "a"),
    "propertyNames": (map_of({"maxLength": 3}), {"a": 1}, {"a": "b"}),
    "minProperties": (closed(a=NUMBER, b=NUMBER) | {"required": [], "minProperties": 2}, None, 1),
    "patternProperties": (
        {"patternProperties": {"a": NUMBER, "b": NUMBER}, "additionalProperties": False},
        {"a": 1},
        {"a": "b"},
    ),
}


@pytest.fixture(scope="module")
def allows(tiny):
    compile_grammar = GrammarCompiler(find(tiny), VOCAB)
    encode = find(tiny).load_tokenizer().encode

    def allows(grammar, instance):
        matcher = compile_grammar(grammar)
        for token in encode(json.dumps(instance)):
            if not matcher.allowed()[0] >> token & 1:
                return False
            matcher.consume(token, may_be_slow=False)
        return matcher.allowed()[1]

    return allows


def grammar_of(**fields):
    request = openai_request(messages=QUESTION, **fields)
    return asyncio.run(build_grammar(request.options, request.chat))


def format_grammar(schema, *, strict):
    asked = {"name": "answer", "schema": schema, "strict": strict}
    return grammar_of(response_format={"type": "json_schema", "json_schema": asked})


def tool(name, schema, *, strict):
    return {"function": {"name": name, "parameters": closed(value=schema), "strict": strict}}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ENFORCED)
def test_a_generated_schema_is_enforced(allows, name, strict):
    schema, good, bad = ENFORCED[name]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert (validator.is_valid(good), validator.is_valid(bad)) == (True, False)
    grammar = format_grammar(schema, strict=strict)
    assert (allows(grammar, good), allows(grammar, bad)) == (True, False)


def test_a_variant_must_state_its_tag(allows):
    grammar = format_grammar(schema_of(Branch), strict=True)
    assert not allows(grammar, {"kind": "branch", "child": {"value": 1}})


@pytest.mark.parametrize("keyword", LOOSE)
def test_the_rest_of_a_loose_schema_is_enforced(allows, keyword):
    schema, good, bad = LOOSE[keyword]
    good = good or {"a": 1, "b": 2}
    assert jsonschema.Draft202012Validator(schema).is_valid(good)
    grammar = format_grammar(schema, strict=False)
    assert (allows(grammar, good), allows(grammar, bad)) == (True, False)


@pytest.mark.parametrize("keyword", LOOSE)
def test_a_strict_tool_is_refused_with_its_name_and_the_place(keyword):
    schema, _, _ = LOOSE[keyword]
    tools = [tool("loose", schema, strict=False), tool("tag", schema, strict=True)]
    with pytest.raises(RequestError) as raised:
        grammar_of(tools=tools, tool_choice="required")
    assert f"the tool 'tag', {keyword} at #/properties/value cannot be" in raised.value.message
    assert raised.value.param == "tools"


def test_a_loose_tool_can_be_called_beside_a_strict_one(allows):
    tools = [tool("a", NUMBER, strict=True), tool("b", schema_of(set[int]), strict=False)]
    grammar = grammar_of(tools=tools, tool_choice="required")
    assert allows(grammar, [{"name": "b", "arguments": {"value": [1]}}])


def test_nested_maps_of_enums_stay_small():
    schema = NUMBER
    for _ in range(20):
        schema = map_of({"enum": ["a", "b", "c"]}, schema)
    assert len(format_grammar(schema, strict=True)) < 10_000


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "strin"},
        {"properties": 3},
        {"$ref": "#/$defs/gone"},
        {"oneOf": [{"properties": []}, {"$ref": "#/a/b"}]},
        {"propertyNames": {"enum": 3}},
        {"patternProperties": 3},
    ],
)
def test_a_broken_schema_is_refused_even_if_it_is_not_strict(schema):
    with pytest.raises(RequestError, match="response_format is invalid"):
        format_grammar(schema, strict=False)
