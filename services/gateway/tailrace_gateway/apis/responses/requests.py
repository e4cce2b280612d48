"""Parses the body of /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tailrace_gateway.apis.base import RequestBody
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.apis.responses.items import Item, to_messages
from tailrace_gateway.apis.responses.store import ResponseStore
from tailrace_gateway.apis.responses.stored_images import with_numbers
from tailrace_gateway.apis.responses.writer import API_NAME
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.body import Body, Unsupported, one_of
from tailrace_gateway.frontend.input.chat import Chat, Function, ReasoningEffort
from tailrace_gateway.frontend.input.options import (
    NOT_FOR_ONE_ANSWER,
    Count,
    Options,
    StructuredOutputs,
)
from tailrace_gateway.frontend.request import Caller, FrontendRequest, WriterSpec
from tailrace_shared.errors import RequestError

LOGPROBS = "message.output_text.logprobs"


class FunctionTool(Function):
    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "function"):
            raise ValueError(f"only functions are supported, not {str(data['type'])[:100]!r}")
        return data

    def to_json(self) -> Json:
        return self.model_dump() | {"strict": self.strict}


class NamedTool(Body):
    type: Literal["function"]
    name: str


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: ReasoningEffort | None = None


def as_item_list(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(Options, RequestBody):
    unsupported: ClassVar[Unsupported] = {
        **NOT_FOR_ONE_ANSWER,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: Annotated[
        list[Item], BeforeValidator(as_item_list, json_schema_input_type=str | list[Item])
    ] = Field(default=[])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[FunctionTool] = Field(default=[])
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedTools,
        one_of("none, auto, required, a function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    include: list[str] = Field(default=[])
    metadata: dict[str, Any] = Field(default={})
    chat_template_kwargs: dict[str, Any] = Field(default={})
    mm_processor_kwargs: dict[str, Any] = Field(default={})

    async def resolve(self, frontend: Frontend, caller: Caller) -> FrontendRequest:
        """Put the items of earlier responses in place of their ids."""
        store = ResponseStore(frontend, caller)
        items: list[Item] = []
        if self.previous_response_id:
            previous = await store.find(self.previous_response_id, "previous_response_id")
            items += map(Item.parse, previous.input + previous.response["output"])
        for item in self.input:
            is_reference = item.type == "item_reference"
            items.append(Item.parse(await store.find_item(item.id)) if is_reference else item)
        self.input = items
        return self.to_request()

    def to_request(self) -> FrontendRequest:
        if not self.input:
            raise RequestError("input must not be empty", "input")
        items = [item.to_json() for item in self.input]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = Chat.parse(
            {
                "messages": system + to_messages(items),
                "parallel_tool_calls": self.parallel_tool_calls,
                "reasoning_effort": self.reasoning.effort,
                "include_reasoning": self.include_reasoning,
                "chat_template_kwargs": self.chat_template_kwargs,
                "mm_processor_kwargs": self.mm_processor_kwargs,
                **self._tool_fields(),
            }
        )
        stored = with_numbers(items, chat.images.parts)
        return FrontendRequest(
            inputs=chat,
            options=self,
            writer=WriterSpec(API_NAME, {"echoed": self._echoed(), "input": stored}),
            is_stored=self.store,
            clamps_max_tokens=True,
        )

    @model_validator(mode="after")
    def _accept_own_spellings(self) -> Self:
        for index, item in enumerate(self.input):
            item.name_images(f"input.{index}")
        if LOGPROBS in self.include:
            raise RequestError(f"{LOGPROBS} is not supported: use /v1/chat/completions", "include")
        if self.max_output_tokens == 0:
            raise RequestError("max_output_tokens must be at least 1", "max_output_tokens")
        self.max_tokens = self.max_output_tokens or self.max_tokens
        if self.truncation == "auto":
            self.truncate_prompt_tokens = self.truncate_prompt_tokens or -1
        asked = self.text.format
        if asked.type == "text":
            return self
        if self.structured_outputs:
            raise RequestError("give text.format or structured_outputs, not both", "text")
        if asked.type == "json_schema" and asked.schema_ is None:
            raise RequestError("text.format needs its schema", "text")
        self.structured_outputs = StructuredOutputs(
            json=asked.schema_ or {"type": "object"},
            origin="text.format",
            strict=bool(asked.strict),
        )
        return self

    def _tool_fields(self) -> Json:
        tools = self.tools
        choice: Any = self.tool_choice
        if isinstance(choice, NamedTool):
            choice = {"function": {"name": choice.name}}
        elif isinstance(choice, AllowedTools):
            allowed = {tool.name for tool in choice.tools}
            unknown = allowed - {tool.name for tool in tools}
            if unknown:
                raise RequestError(
                    f"tool_choice names {min(unknown)!r}, which is not in tools", "tool_choice"
                )
            tools = [tool for tool in tools if tool.name in allowed]
            choice = choice.mode
        return {"tools": [{"function": tool.to_json()} for tool in tools], "tool_choice": choice}

    def _echoed(self) -> Json:
        names = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "previous_response_id",
            "reasoning",
            "temperature",
            "tool_choice",
            "top_p",
            "truncation",
        }
        return self.model_dump(include=names) | {
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "tools": [tool.to_json() for tool in self.tools],
        }
