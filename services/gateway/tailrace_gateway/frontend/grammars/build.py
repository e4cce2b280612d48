"""Turns structured outputs, forced tool calls and a thought's budget into one checked grammar."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from llguidance import LLMatcher, grammar_from

from tailrace_gateway.frontend.formats.calls import HARMONY, PLAIN_ARGUMENTS, PLAIN_LIST, CallForm
from tailrace_gateway.frontend.grammars.arguments import InexpressibleError
from tailrace_gateway.frontend.grammars.calls import calls_rule
from tailrace_gateway.frontend.grammars.check import check_grammar, convert_grammar, threads_of
from tailrace_gateway.frontend.grammars.lark import COMPACT, SPACED, Rules, encode_schema, quote
from tailrace_gateway.frontend.grammars.schemas import adapt_schema
from tailrace_gateway.frontend.grammars.thoughts import (
    ThoughtPlan,
    text_then_calls,
    unmarked_thought_error,
    with_thought,
)
from tailrace_gateway.frontend.input.chat import Chat, Tool
from tailrace_gateway.frontend.input.options import Options, StructuredOutputs
from tailrace_gateway.frontend.limits.checks import check_json_shape
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError

MAX_GRAMMAR_LENGTH = 1 << 20


class Grammar(NamedTuple):
    text: str = ""  # empty if the output is free
    binds_answer: bool = False  # The whole answer is constrained, from its start.
    call_form: CallForm | None = None  # in which it makes the model write any calls


class GrammarBuilder:
    """A forced tool call takes the place of any structured output. An optional one is beside it."""

    def __init__(
        self, tokenizer: Tokenizer, stop_ids: Collection[int], limits: LimitSettings, tenant: str
    ) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._limits = limits
        self._tenant = tenant
        self._param = ""  # the field that an error blames

    async def build(
        self, options: Options, chat: Chat | None, thought: ThoughtPlan | None
    ) -> Grammar:
        """It may take seconds."""
        if thought and thought.state == "after":
            thought = None
        if thought and not (thought.form.opening and thought.form.closing):
            if thought.budget is not None:
                raise unmarked_thought_error(thought.form.opening_pattern)
            thought = None  # Only patterns describe it, and a grammar cannot follow those.
        try:
            grammar = await self._build(options.structured_outputs, chat, thought)
        except (ValueError, RecursionError) as error:
            reason = " ".join(str(error).split())[:500]
            param = self._param
            cause = f"{param} is invalid or unsupported"
            raise RequestError(f"{cause}: {reason}", param, cause=cause) from None
        if grammar.text and options.min_tokens:
            raise RequestError(f"min_tokens cannot be combined with {self._param}", "min_tokens")
        return grammar

    async def _build(
        self, wanted: StructuredOutputs | None, chat: Chat | None, thought: ThoughtPlan | None
    ) -> Grammar:
        is_forced = bool(chat and chat.forces_tool_call)
        answer = await self._answer_grammar(wanted) if wanted and not is_forced else ""
        if chat and chat.tool_choice != "none" and (is_forced or answer):
            self._param = "tools"
            return await self._adapt_if_refused(partial(self._with_calls, chat, answer, thought))
        if chat and chat.tool_choice == "auto" and any(each.function.strict for each in chat.tools):
            self._param = "tools"
            with contextlib.suppress(InexpressibleError):
                return await self._adapt_if_refused(partial(self._with_strict_calls, chat, thought))
            self._param = ""
        if not thought or (not answer and thought.budget is None):
            return Grammar(answer, binds_answer=bool(answer))
        self._param = self._param or "thinking_token_budget"
        text = self._combine(Rules(self._tokenizer.added_token_ids), thought, answer)
        await self._check(text)
        return Grammar(text, binds_answer=bool(answer))

    async def _answer_grammar(self, wanted: StructuredOutputs) -> str:
        self._param = wanted.origin
        make = partial(output_grammar, wanted, self._limits)
        if wanted.json_object or wanted.schema_ is not None:
            return (await self._adapt_if_refused(make)).text
        text = (await asyncio.to_thread(make)).text
        if wanted.grammar is not None:
            check_length(text)
            text = await convert_grammar(text, self._tenant)
        if text:
            await self._check(text)
        return text

    async def _adapt_if_refused(self, make_grammar: Callable[..., Grammar]) -> Grammar:
        """Schemas are adapted only if llguidance refuses them as they are."""
        grammar = await asyncio.to_thread(make_grammar)
        check_length(grammar.text)
        try:
            await check_grammar(grammar.text, self._tenant)
        except ValueError:
            make_adapted = partial(make_grammar, adapts=True)
            loop = asyncio.get_running_loop()
            grammar = await loop.run_in_executor(threads_of(self._tenant), make_adapted)
            await self._check(grammar.text)
        return grammar

    async def _check(self, grammar: str) -> None:
        check_length(grammar)
        await check_grammar(grammar, self._tenant)

    def _with_calls(
        self, chat: Chat, answer: str, thought: ThoughtPlan | None, *, adapts: bool = False
    ) -> Grammar:
        """Calls have the model's own form where that can enforce their schemas."""
        plain = PLAIN_ARGUMENTS if isinstance(chat.tool_choice, Tool) else PLAIN_LIST
        for form in *self._tokenizer.reply_format.calls[:1], plain:
            rules = Rules(self._tokenizer.added_token_ids)
            try:
                calls = calls_rule(rules, chat, form, adapts=adapts)
            except InexpressibleError:
                continue
            text = self._combine(rules, thought, answer, calls)
            return Grammar(text, binds_answer=True, call_form=form)
        raise AssertionError("JSON can enforce any schema")

    def _with_strict_calls(
        self, chat: Chat, thought: ThoughtPlan | None, *, adapts: bool = False
    ) -> Grammar:
        """The model is free until it begins a call, so a token of its own must mark that."""
        form = self._tokenizer.reply_format.calls[0]
        rules = Rules(self._tokenizer.added_token_ids)
        marker_id = rules.token_of(form.opening or form.head)
        # In a reply of messages, that token also begins those that are not calls.
        if marker_id is None or (form == HARMONY and not thought):
            raise InexpressibleError
        calls = calls_rule(rules, chat, form, adapts=adapts)
        return Grammar(
            rules.grammar(text_then_calls(rules, thought, self._stop_ids, marker_id, calls))
        )

    def _combine(
        self, rules: Rules, thought: ThoughtPlan | None, answer: str, calls: str = ""
    ) -> str:
        """`answer` is a whole grammar, which stays apart to keep its own rules and options."""
        reference = "@answer" if answer else ""
        start = " | ".join(filter(None, [reference, calls]))
        if thought:
            start = with_thought(rules, thought, self._stop_ids, answer=reference, calls=calls)
        if not answer:
            return rules.grammar(start)
        grammars = [{"lark_grammar": rules.grammar(start)}, as_part(answer) | {"name": "answer"}]
        return json.dumps({"grammars": grammars})


def as_part(grammar: str) -> dict[str, Any]:
    """llguidance takes Lark, or else JSON that lists grammars."""
    if not grammar.lstrip().startswith("{"):
        return {"lark_grammar": grammar}
    parts: list[dict[str, Any]] = json.loads(grammar)["grammars"]
    if len(parts) > 1:
        raise ValueError("a list of grammars cannot be combined with tools or a thought")
    return parts[0]


def check_length(grammar: str) -> None:
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"its grammar is longer than {MAX_GRAMMAR_LENGTH} characters")


def output_grammar(
    wanted: StructuredOutputs, limits: LimitSettings, *, adapts: bool = False
) -> Grammar:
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
        return Grammar(LLMatcher.grammar_from_json_schema(encode_schema(parsed, whitespace)))
    if wanted.regex is not None:
        return Grammar(grammar_from("regex", wanted.regex))
    if wanted.choice is not None:
        # As one terminal the labels cost the parser one item. As a rule they would cost one each.
        labels = " | ".join(map(quote, wanted.choice))
        return Grammar(grammar_from("lark", f"start: LABEL\nLABEL: {labels}"))
    return Grammar(wanted.grammar or "")
