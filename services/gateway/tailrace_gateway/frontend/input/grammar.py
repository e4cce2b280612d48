"""Structured outputs and forced tool calls, as llguidance grammars."""

import asyncio
import json
from typing import Any

from llguidance import LLMatcher, grammar_from

from tailrace_gateway.frontend.input.chat import Chat, Function, Tool
from tailrace_gateway.frontend.input.grammar_check import check_grammar, convert_grammar
from tailrace_gateway.frontend.input.options import Options, StructuredOutputs
from tailrace_gateway.frontend.limits.checks import check_depth
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError

MAX_GRAMMAR_LENGTH = 1 << 20
# Given the choice, a model may write whitespace for ever.
SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMPACT = {"whitespace_flexible": False}


def forces_a_call(chat: Chat | None) -> bool:
    return bool(chat and chat.tool_choice not in ("none", "auto"))


async def build_grammar(
    options: Options, chat: Chat | None, limits: LimitSettings, tenant: str
) -> str:
    """A checked grammar. It may take seconds."""
    wanted = options.structured_outputs or StructuredOutputs()
    param = "tools" if forces_a_call(chat) else wanted.origin
    try:
        if chat and forces_a_call(chat):
            grammar = await asyncio.to_thread(tool_grammar, chat)
        else:
            grammar = await asyncio.to_thread(output_grammar, wanted, limits)
            if wanted.grammar is not None:
                check_length(grammar)
                grammar = await convert_grammar(grammar, tenant)
        check_length(grammar)
        if grammar and (problem := await check_grammar(grammar, tenant)):
            raise ValueError(problem)
    except (ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())[:500]
        raise RequestError(f"{param} is invalid or unsupported: {reason}", param) from None
    if grammar and options.min_tokens:
        raise RequestError(f"min_tokens cannot be combined with {param}", "min_tokens")
    return grammar


def check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"its grammar is longer than {MAX_GRAMMAR_LENGTH} characters")


def output_grammar(wanted: StructuredOutputs, limits: LimitSettings) -> str:
    schema = {"type": "object"} if wanted.json_object else wanted.schema_
    if sum(x is not None for x in (schema, wanted.regex, wanted.choice, wanted.grammar)) > 1:
        raise ValueError("it may hold only one of json, regex, choice and grammar")
    if schema is not None:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        check_depth(parsed, limits, wanted.origin)
        style = COMPACT if wanted.disable_any_whitespace else SPACED
        return LLMatcher.grammar_from_json_schema(styled(parsed, style))
    if wanted.regex is not None:
        return grammar_from("regex", wanted.regex)
    if wanted.choice is not None:
        # As one terminal the labels cost the parser one item, where a rule would cost one each.
        labels = " | ".join(map(literal, wanted.choice))
        return grammar_from("lark", f"start: LABEL\nLABEL: {labels}")
    return wanted.grammar or ""


def tool_grammar(chat: Chat) -> str:
    functions = [tool.function for tool in chat.tools]
    if isinstance(choice := chat.tool_choice, Tool):
        named = next(each for each in functions if each.name == choice.function.name)
        return LLMatcher.grammar_from_json_schema(arguments(named))
    # A schema for each tool, not one for all, so that each keeps its own $defs.
    heads = [literal(f'{{"name": {literal(each.name)}, "arguments": ') for each in functions]
    rules = [
        'start: "[" call (", " call)* "]"' if chat.parallel_tool_calls else 'start: "[" call "]"',
        "call: " + " | ".join(f'{head} arguments{i} "}}"' for i, head in enumerate(heads)),
        *(f"arguments{i}: %json {arguments(each)}" for i, each in enumerate(functions)),
    ]
    return grammar_from("lark", "\n".join(rules))


def arguments(function: Function) -> str:
    """A function that lists its parameters takes no others, unless it says so."""
    schema = function.parameters or {"properties": {}}
    is_plain = "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return styled({"type": "object", "additionalProperties": not is_plain} | schema, SPACED)


def styled(schema: Any, style: dict[str, Any]) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return json.dumps(schema | {"x-guidance": style}, allow_nan=False)


def literal(text: str) -> str:
    """A JSON string that is a Lark string too: Lark refuses a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
