"""Reshapes earlier replies and tool results into what a chat template can render in full.

Templates differ in what they take, and some drop the rest in silence. So each is probed once.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from tailrace_gateway.frontend.formats.calls import CallForm
from tailrace_gateway.frontend.formats.writing import WrittenCall, as_json, write_calls
from tailrace_gateway.frontend.input.chat import Message
from tailrace_gateway.frontend.templates.content_forms import CALL_ID, ContentForms, Conversation
from tailrace_shared.errors import RequestError

Call = dict[str, Any]

THOUGHT_KEYS = "reasoning", "reasoning_content", "thinking"  # each template reads one of them
SHORT_ID = re.compile("[A-Za-z0-9]{9}")
ARGUMENT_TEXTS = "firstprobeargument", "secondprobeargument"
RESULT_TEXT = "proberesult"
SYSTEM_TEXT = "probesystem"


class Histories:
    def __init__(
        self, render: Callable[[Conversation], str], forms: ContentForms, call_form: CallForm
    ) -> None:
        """`call_form` is used for calls that the template itself does not write."""
        self._render = render
        self._forms = forms
        self._call_form = call_form

    def adapt(self, messages: list[Message]) -> Conversation:
        messages = [with_thought_keys(message) for message in messages]
        if any(each.role == "system" for each in messages[1:]) and not self._takes_later_system:
            messages = with_one_system_message(messages)
        if any(message.tool_calls or message.role == "tool" for message in messages):
            messages = self._adapt_calls(with_result_names(messages))
        return [message.for_template(self._forms) for message in messages]

    def _adapt_calls(self, messages: list[Message]) -> list[Message]:
        renders_calls = self._takes_objects or self._renders_calls(1, as_text=True)
        if self._needs_short_ids:
            messages = [with_short_ids(message) for message in messages]
        if self._takes_objects or not renders_calls:
            messages = [with_parsed_arguments(message) for message in messages]
        if not renders_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        elif not self._takes_several_calls:
            messages = one_call_a_turn(messages)
        if renders_calls and not self._takes_text_beside_thought:
            messages = [with_text_as_thought(message) for message in messages]
        return messages if self._renders_results else results_as_user_messages(messages)

    @cached_property
    def _takes_later_system(self) -> bool:
        turns = [{"role": role, "content": "text"} for role in ("system", "user", "assistant")]
        later = {"role": "system", "content": SYSTEM_TEXT}
        return SYSTEM_TEXT in self._try([*turns, later, turns[1]])

    @cached_property
    def _takes_objects(self) -> bool:
        return self._renders_calls(1)

    @cached_property
    def _takes_several_calls(self) -> bool:
        return self._renders_calls(2, as_text=not self._takes_objects)

    @cached_property
    def _needs_short_ids(self) -> bool:
        return self._takes_objects and not self._renders_calls(1, call_id="call_" + "a" * 24)

    @cached_property
    def _takes_text_beside_thought(self) -> bool:
        as_text = not self._takes_objects
        return self._renders_calls(1, as_text=as_text, content="text", thinking="text")

    @cached_property
    def _renders_results(self) -> bool:
        return any(RESULT_TEXT in self._probe(1, as_text=each) for each in (False, True))

    def _renders_calls(self, count: int, **options: Any) -> bool:
        prompt = self._probe(count, **options)
        return all(text in prompt for text in ARGUMENT_TEXTS[:count])

    def _probe(
        self, count: int, *, as_text: bool = False, call_id: str = CALL_ID, **fields: str
    ) -> str:
        calls = []
        for text in ARGUMENT_TEXTS[:count]:
            arguments = json.dumps({"key": text}) if as_text else {"key": text}
            function = {"name": "probe", "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
        result = {"role": "tool", "content": RESULT_TEXT, "tool_call_id": call_id, "name": "probe"}
        reply = {"role": "assistant", "tool_calls": calls, **fields}
        turns: Conversation = [{"role": "user", "content": "text"}, reply, *[result] * count]
        return self._try(turns) or self._try([{"role": "system", "content": "text"}, *turns])

    def _try(self, turns: Conversation) -> str:
        try:
            return self._render([Message.parse(turn).for_template(self._forms) for turn in turns])
        except RequestError:
            return ""

    def _with_calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        functions = map(function_of, message.tool_calls)
        calls = [WrittenCall(str(each.get("name")), each.get("arguments")) for each in functions]
        text = "\n".join(filter(None, [message.content, write_calls(self._call_form, calls)]))
        return message.model_copy(update={"content": text, "tool_calls": []})


def field_of(message: Message, name: str) -> Any:
    return (message.model_extra or {}).get(name)


def function_of(call: Call) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """A later one stays in its place, since moving it would spoil the cached prefix."""
    turns: list[Message] = []
    for is_prompt, group in groupby(messages, key=lambda each: each.role in ("system", "user")):
        run = list(group)
        if is_prompt and not turns:
            opening = list(takewhile(lambda each: each.role == "system", run))
            turns += joined(opening, "system")
            run = run[len(opening) :]
        turns += joined(run, "user") if any(each.role == "system" for each in run) else run
    return turns


def joined(messages: list[Message], role: str) -> list[Message]:
    if not messages:
        return []
    text = "\n\n".join(message.content for message in messages)
    return [messages[0].model_copy(update={"role": role, "content": text})]


def with_thought_keys(message: Message) -> Message:
    thought = next(filter(None, (field_of(message, key) for key in THOUGHT_KEYS)), None)
    if message.role != "assistant" or not isinstance(thought, str):
        return message
    return message.model_copy(update=dict.fromkeys(THOUGHT_KEYS, thought))


def with_text_as_thought(message: Message) -> Message:
    thought = field_of(message, "thinking")
    if not (message.tool_calls and message.content and thought):
        return message
    thoughts = dict.fromkeys(THOUGHT_KEYS, f"{thought}\n\n{message.content}")
    return message.model_copy(update={"content": "", **thoughts})


def with_result_names(messages: list[Message]) -> list[Message]:
    """Clients give a result only its call's id, and some templates want the tool's name."""
    names = {}
    named = []
    for message in messages:
        for call in message.tool_calls:
            names[str(call.get("id"))] = function_of(call).get("name")
        name = names.get(str(field_of(message, "tool_call_id")))
        lacks_name = message.role == "tool" and name and not field_of(message, "name")
        named.append(message.model_copy(update={"name": name}) if lacks_name else message)
    return named


def with_short_ids(message: Message) -> Message:
    def shorten(call_id: Any) -> str:
        text = str(call_id)
        digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        return text if SHORT_ID.fullmatch(text) else digest[:9]

    if message.role == "tool":
        return message.model_copy(
            update={"tool_call_id": shorten(field_of(message, "tool_call_id"))}
        )
    calls = [call | {"id": shorten(call.get("id"))} for call in message.tool_calls]
    return message.model_copy(update={"tool_calls": calls})


def with_parsed_arguments(message: Message) -> Message:
    """Templates loop over the arguments, so any that are not an object are put in one."""
    calls = []
    for call in message.tool_calls:
        if not isinstance(call.get("function"), dict):
            calls.append(call)
            continue
        arguments: Any = call["function"].get("arguments") or {}
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        if not isinstance(arguments, dict):
            text = arguments if isinstance(arguments, str) else as_json(arguments)
            arguments = {"INVALID_JSON": text}
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message.model_copy(update={"tool_calls": calls})


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each call a turn of its own, followed by its result."""
    turns = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(message.tool_calls) < 2:
            turns.append(message)
            continue
        following = (messages[each] for each in range(index, len(messages)))
        results = list(takewhile(lambda each: each.role == "tool", following))
        index += len(results)
        by_id: dict[str, list[Message]] = {}
        for result in results:
            by_id.setdefault(str(field_of(result, "tool_call_id")), []).append(result)
        for call in message.tool_calls:
            turns.append(message.model_copy(update={"tool_calls": [call]}))
            own_results = by_id.get(str(call.get("id")))
            if own_results:
                turns.append(own_results.pop(0))
            message = Message(role=message.role)
        turns += [result for left_over in by_id.values() for result in left_over]
    return turns


def results_as_user_messages(messages: list[Message]) -> list[Message]:
    """Such templates often want the roles to alternate, so neighbouring results are joined."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            texts = [f"<tool_response>\n{each.content}\n</tool_response>" for each in group]
            turns.append(Message(role="user", content="\n".join(texts)))
        else:
            turns += group
    return turns
