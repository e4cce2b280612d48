"""Rules for tool calls, in the form that the model writes them."""

from tailrace_gateway.frontend.formats.calls import NAME, CallForm
from tailrace_gateway.frontend.formats.parameters import Schema
from tailrace_gateway.frontend.grammars.arguments import ArgumentRules
from tailrace_gateway.frontend.grammars.lark import Rules, quote
from tailrace_gateway.frontend.grammars.schemas import adapt_schema
from tailrace_gateway.frontend.input.chat import Chat, Function, Tool


def calls_rule(rules: Rules, chat: Chat, form: CallForm, *, adapts: bool) -> str:
    """One or more calls. Raise InexpressibleError if the form cannot enforce a tool's schema."""
    choices = []
    for function in chat.callable_functions:
        # Each tool gets a schema of its own, so that it keeps its own $defs.
        arguments = ArgumentRules(rules, arguments_schema(function, adapts=adapts)).in_form(form)
        if form.syntax == "envelope":
            # The lexer never goes back, so these are split as they would be in an answer's JSON.
            pieces = (
                "{",
                '"name"',
                ": ",
                quote(function.name),
                ", ",
                quote(form.arguments_key),
                ": ",
            )
            arguments = f'{" ".join(map(quote, pieces))} {arguments} "}}"'
        head = rules.literal(form.head.replace(NAME, function.name))
        if form.syntax == "envelope" and form.head.endswith("\n"):
            # Models of one format differ in whether they write this line break.
            head = rules.literal(form.head.removesuffix("\n")) + ' "\\n"?'
        choices.append(f"{head} {arguments} {rules.literal(form.tail)}")
    calls = rules.add(" | ".join(choices))
    if chat.parallel_tool_calls and not (form.is_single or isinstance(chat.tool_choice, Tool)):
        separator = ", " if form.is_list else form.separator
        calls = f"{calls} ({rules.literal(separator)} {calls})*"
    if form.separator == "\n" and not form.closing:
        calls += ' "\\n"?'  # Some models end with one, which must not commit them to another call.
    if form.is_list:
        calls = f'"[" {calls} "]"'
    return f"{rules.literal(form.opening)} {calls} {rules.literal(form.closing)}"


def arguments_schema(function: Function, *, adapts: bool) -> Schema:
    """A function that lists its parameters takes no others, unless its schema says so."""
    schema = function.parameters or {"properties": {}}
    is_composed = bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})
    lists_parameters = "properties" in schema and not is_composed
    defaults = {"type": "object", "additionalProperties": not lists_parameters}
    schema = defaults | schema
    if not adapts:
        return schema
    try:
        return adapt_schema(schema, strict=function.strict)
    except ValueError as error:
        raise ValueError(f"in the tool {function.name!r}, {error}") from None
