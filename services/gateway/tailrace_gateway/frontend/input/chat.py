"""A conversation and its tools, in the shape that Hugging Face chat templates read."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, WrapValidator, model_validator

from tailrace_gateway.frontend.images.parts import PromptImages, find_images, parse_image_part
from tailrace_gateway.frontend.input.body import Body, one_of
from tailrace_gateway.frontend.templates.content_forms import ContentForms
from tailrace_shared.errors import RequestError

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class JoinedParts(str):
    """Content that came as a list. It keeps the parts, since some templates read each one."""

    parts: list[str]  # Each is a text or an ImagePart.


def join_parts(content: Any, validate_string: Callable[[Any], str]) -> str:
    if not isinstance(content, list):
        return validate_string(content)
    texts = [text_of_part(part) for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a text part must hold a string")
    joined = JoinedParts(validate_string("\n".join(texts)))
    joined.parts = texts
    return joined


def text_of_part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    image = parse_image_part(part)
    if image:
        return image
    kind = part.get("type")
    # A part holds its text under "text", or, as a refusal or a thought does, under its own type.
    if kind in ("refusal", "thinking") and kind in part:
        return part[kind]
    if kind != "text" and "text" not in part:
        raise ValueError(f"only parts that hold text or an image are supported, not {kind!r}")
    return part.get("text")


def parts_of(content: str) -> list[str]:
    return content.parts if isinstance(content, JoinedParts) else []


class Message(Body):
    model_config = ConfigDict(extra="allow")  # Templates read other fields too, such as `name`.

    role: str = Field(min_length=1)
    content: Annotated[str, WrapValidator(join_parts)] = ""
    tool_calls: list[dict[str, Any]] = Field(default=[])

    @model_validator(mode="before")
    @classmethod
    def _accept_refusal(cls, data: Any) -> Any:
        """A reply that was a refusal comes back with its text in that field."""
        if isinstance(data, dict) and data.get("refusal") and not data.get("content"):
            return data | {"content": data["refusal"]}
        return data

    def for_template(self, forms: ContentForms) -> dict[str, Any]:
        message = self.model_dump()
        message["content"] = forms[self.role].content(str(self.content), parts_of(self.content))
        for call in message["tool_calls"]:
            call.setdefault("type", "function")
        if not self.tool_calls:
            del message["tool_calls"]  # Templates test whether the key is there.
        return message


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(default=False, exclude=True)  # It is not for the model to read.


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Chat(Body):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    documents: list[dict[str, Any]] = Field(default=[])
    tools: list[Tool] = Field(default=[])
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool, one_of("none, auto, required or a function")
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    include_reasoning: bool = True
    mm_processor_kwargs: dict[str, Any] = Field(default={})

    @property
    def images(self) -> PromptImages:
        parts = []
        for index, message in enumerate(self.messages):
            if isinstance(message.content, JoinedParts):
                parts += find_images(message.content.parts, f"messages.{index}.content")
        return PromptImages(parts, self.mm_processor_kwargs)

    @property
    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            name = self.tool_choice.function.name
            return [next(each for each in functions if each.name == name)]
        return functions

    @property
    def forces_tool_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @model_validator(mode="after")
    def _check_tool_choice(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        choice = self.tool_choice
        if isinstance(choice, Tool) and choice.function.name not in names:
            raise RequestError(
                f"tool_choice names {choice.function.name!r}, which is not in tools", "tool_choice"
            )
        if choice == "required" and not names:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if not names:
            self.tool_choice = "none"
        return self
