"""Turns structured outputs and forced tool calls into llguidance grammars."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLMatcher, grammar_from

from tailrace_gateway.frontend.input.chat import Chat, Function, Tool
from tailrace_gateway.frontend.input.grammar_check import check_grammar, convert_grammar, threads_of
from tailrace_gateway.frontend.input.options import Options, StructuredOutputs
from tailrace_gateway.frontend.input.schemas import adapt_schema
from tailrace_gateway.frontend.limits.checks import check_json_shape
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError

MAX_GRAMMAR_LENGTH = 1 << 20
# JSON's whitespace is fixed, since a model that is free to write it may never stop.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPACT = {"whitespace_flexible": False}


async def build_grammar(
    options: Options, chat: Chat | None, limits: LimitSettings, tenant: str
) -> str:
    """Return a checked grammar, or "" if the output is free. It may take seconds.

    A forced tool call takes the place of any structured output.
    """
    wanted = options.structured_outputs
    try:
        if chat and chat.forces_tool_call:
            param = "tools"
            grammar = await schema_grammar(partial(tool_grammar, chat), tenant)
        elif wanted and (wanted.json_object or wanted.schema_ is not None):
            param = wanted.origin
            grammar = await schema_grammar(partial(output_grammar, wanted, limits), tenant)
        elif wanted:
            param = wanted.origin
            grammar = await asyncio.to_thread(output_grammar, wanted, limits)
            if wanted.grammar is not None:
                check_length(grammar)
                grammar = await convert_grammar(grammar, tenant)
            check_length(grammar)
            if grammar:
                await check_grammar(grammar, tenant)
        else:
            return ""
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())[:500]
        raise RequestError(f"{param} is invalid or unsupported: {reason}", param) from None
    if grammar and options.min_tokens:
        raise RequestError(f"min_tokens cannot be combined with {param}", "min_tokens")
    return grammar


async def schema_grammar(make_grammar: Callable[..., str], tenant: str) -> str:
    """Schemas are adapted only if llguidance refuses them as they are."""
    grammar = await asyncio.to_thread(make_grammar)
    check_length(grammar)
    try:
        await check_grammar(grammar, tenant)
    except ValueError:
        make_adapted = partial(make_grammar, adapts=True)
        grammar = await asyncio.get_running_loop().run_in_executor(threads_of(tenant), make_adapted)
        check_length(grammar)
        await check_grammar(grammar, tenant)
    return grammar


def check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"its grammar is longer than {MAX_GRAMMAR_LENGTH} characters")


def output_grammar(
    wanted: StructuredOutputs, limits: LimitSettings, *, adapts: bool = False
) -> str:
    schema = {"type": "object"} if wanted.json_object else wanted.schema_
    kinds = [schema, wanted.regex, wanted.choice, wanted.grammar]
    if len([kind for kind in kinds if kind is not None]) > 1:
        raise ValueError("it may hold only one of json, regex, choice and grammar")
    if schema is not None:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        check_json_shape(parsed, limits, wanted.origin)
        if adapts:
            parsed = adapt_schema(parsed, strict=wanted.strict)
        whitespace = COMPACT if wanted.disable_any_whitespace else SPACED
        return LLMatcher.grammar_from_json_schema(encode_schema(parsed, whitespace))
    if wanted.regex is not None:
        return grammar_from("regex", wanted.regex)
    if wanted.choice is not None:
        # As one terminal the labels cost the parser one item. As a rule they would cost one each.
        labels = " | ".join(map(quote, wanted.choice))
        return grammar_from("lark", f"start: LABEL\nLABEL: {labels}")
    return wanted.grammar or ""


def tool_grammar(chat: Chat, *, adapts: bool = False) -> str:
    """For a named tool, its arguments alone. For "required", a JSON list of calls."""
    functions = [tool.function for tool in chat.tools]
    if isinstance(chat.tool_choice, Tool):
        name = chat.tool_choice.function.name
        function = next(each for each in functions if each.name == name)
        return LLMatcher.grammar_from_json_schema(arguments_schema(function, adapts=adapts))
    # Each tool gets a schema of its own, so that it keeps its own $defs.
    calls = []
    argument_rules = []
    for index, function in enumerate(functions):
        opening = quote(f'{{"name": {quote(function.name)}, "arguments": ')
        calls.append(f'{opening} arguments{index} "}}"')
        argument_rules.append(
            f"arguments{index}: %json {arguments_schema(function, adapts=adapts)}"
        )
    start = '"[" call (", " call)* "]"' if chat.parallel_tool_calls else '"[" call "]"'
    rules = [f"start: {start}", f"call: {' | '.join(calls)}", *argument_rules]
    return grammar_from("lark", "\n".join(rules))


def arguments_schema(function: Function, *, adapts: bool) -> str:
    """A function that lists its parameters takes no others, unless its schema says so."""
    schema = function.parameters or {"properties": {}}
    is_composed = bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})
    lists_parameters = "properties" in schema and not is_composed
    defaults = {"type": "object", "additionalProperties": not lists_parameters}
    schema = defaults | schema
    if adapts:
        try:
            schema = adapt_schema(schema, strict=function.strict)
        except ValueError as error:
            raise ValueError(f"in the tool {function.name!r}, {error}") from None
    return encode_schema(schema, SPACED)


def encode_schema(schema: Any, whitespace: dict[str, Any]) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return json.dumps(schema | {"x-guidance": whitespace}, allow_nan=False)


def quote(text: str) -> str:
    """A string literal that is valid in both JSON and Lark. Lark refuses an unescaped DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
