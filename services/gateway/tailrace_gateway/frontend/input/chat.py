"""A conversation and its tools."""

import contextlib
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, WrapValidator, model_validator

from tailrace_gateway.frontend.input.options import Body, one_of
from tailrace_gateway.frontend.templates.content_forms import ContentForms
from tailrace_shared.errors import RequestError


class JoinedParts(str):
    """A content that came as a list, whose parts some templates take one by one."""

    parts: list[str]


def join_parts(content: Any, check_string: Callable[[Any], str]) -> str:
    if not isinstance(content, list):
        return check_string(content)
    texts: list[Any] = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind != "text":
            raise ValueError(f"only text parts are supported, not {kind!r}")
        texts.append(part.get("text") if isinstance(part, dict) else part)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a text part must hold a string")
    joined = JoinedParts(check_string("\n".join(texts)))
    joined.parts = texts
    return joined


class Message(Body):
    model_config = ConfigDict(extra="allow")  # templates read fields such as `name`

    role: str = Field(min_length=1)
    content: Annotated[str, WrapValidator(join_parts)] = ""
    tool_calls: list[dict[str, Any]] = Field(default=[])

    def for_template(self, forms: ContentForms) -> dict[str, Any]:
        """Templates test whether `tool_calls` is there, and expect arguments as objects."""
        message = self.model_dump()
        parts = self.content.parts if isinstance(self.content, JoinedParts) else None
        message["content"] = forms[self.role].content(str(self.content), parts)
        if not self.tool_calls:
            del message["tool_calls"]
        for call in message.get("tool_calls", ()):
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        return message


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Chat(Body):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    tools: list[Tool] = Field(default=[])
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool, one_of("none, auto, required or a function")
    ] = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_tool_choice(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if isinstance(choice := self.tool_choice, Tool) and choice.function.name not in names:
            raise RequestError(
                f"tool_choice names {choice.function.name!r}, which is not in tools", "tool_choice"
            )
        if choice == "required" and not names:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if not names:
            self.tool_choice = "none"
        return self
