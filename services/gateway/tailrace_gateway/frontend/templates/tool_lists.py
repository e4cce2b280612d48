"""Makes sure that a model is shown its tools, whatever its chat template does with them."""

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tailrace_gateway.frontend.formats.calls import CallForm
from tailrace_gateway.frontend.formats.writing import WrittenCall, as_json, write_calls
from tailrace_gateway.frontend.input.chat import Message, Tool
from tailrace_gateway.frontend.templates.content_forms import ContentForms
from tailrace_shared.errors import RequestError

PROBE_NAME = "probetool"
EMPTY_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_NAME,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
EXAMPLE_CALL = WrittenCall("tool_name", {"parameter": "value"})


class ToolLists:
    def __init__(
        self, render: Callable[..., str], forms: ContentForms, call_form: CallForm | None
    ) -> None:
        self._render = render
        self._forms = forms
        self._call_form = call_form

    @property
    def are_shown(self) -> bool:
        return bool(self._call_form) or self._shows_tools

    def for_template(self, tool: Tool) -> dict[str, Any]:
        fields = tool.model_dump(exclude_none=True)
        if not self._takes_bare_tools:
            fields["function"] = {"name": tool.function.name} | EMPTY_FIELDS | fields["function"]
        return fields

    def show_if_hidden(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Some templates, such as DeepSeek's, leave the tools to the system message."""
        if not self._call_form or self._shows_tools:
            return messages
        if messages[0].role != "system":
            messages = [Message(role="system"), *messages]
        system, *others = messages
        functions = as_json([tool["function"] for tool in tools])
        if self._shows_system_messages_tools:
            update = {"tools": functions} | (system.model_extra or {})
        else:
            example = write_calls(self._call_form, [EXAMPLE_CALL])
            text = f"You can call these tools:\n{functions}\n\nWrite a call like this:\n{example}"
            update = {"content": "\n\n".join(filter(None, [system.content, text]))}
        return [system.model_copy(update=update), *others]

    @cached_property
    def _takes_bare_tools(self) -> bool:
        """Whether a tool may lack its description and its parameters."""
        return bool(self._probe({"type": "function", "function": {"name": PROBE_NAME}}))

    @cached_property
    def _shows_tools(self) -> bool:
        return PROBE_NAME in self._probe(PROBE_TOOL)

    @cached_property
    def _shows_system_messages_tools(self) -> bool:
        return PROBE_NAME in self._probe(PROBE_TOOL, tools=PROBE_NAME)

    def _probe(self, tool: dict[str, Any], **system_fields: str) -> str:
        system = Message.parse({"role": "system", "content": "text", **system_fields})
        user = Message(role="user", content="text")
        for messages in [system, user], [user]:
            with contextlib.suppress(RequestError):
                conversation = [message.for_template(self._forms) for message in messages]
                return self._render(conversation, tools=[tool])
        return ""
