"""Parses the bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tailrace_gateway.apis.anthropic.blocks import Blocks, Turn, to_messages
from tailrace_gateway.apis.base import RequestBody
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.input.body import Body, Unsupported
from tailrace_gateway.frontend.input.chat import Chat, ReasoningEffort
from tailrace_gateway.frontend.input.options import (
    NOT_FOR_ONE_ANSWER,
    Count,
    Options,
    Phrase,
    StructuredOutputs,
)
from tailrace_gateway.frontend.request import FrontendRequest, WriterSpec
from tailrace_shared.errors import RequestError

API_NAME = "anthropic"


class ClientTool(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "custom"):
            raise ValueError(f"only custom tools are supported, not {str(data['type'])[:100]!r}")
        return data


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool" and not self.name:
            raise RequestError("tool_choice of type tool needs its name", "tool_choice")
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Body):
    unsupported: ClassVar[Unsupported] = {
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }

    model: str | None = None
    messages: list[Turn] = Field(min_length=1)
    system: Blocks = Field(default=[])
    tools: list[ClientTool] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def to_chat(self) -> Chat:
        messages = to_messages(self.system, self.messages)
        last = messages[-1]
        if last["role"] == "assistant" and not (last["content"] or last["tool_calls"]):
            messages.pop()  # It begins no reply, and a template could not tell where it ends.
        effort = self.output_config.effort
        variables = self.chat_template_kwargs
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            variables = {"enable_thinking": True, "thinking": True} | variables
        functions = [
            tool.model_dump(exclude={"input_schema"}) | {"parameters": tool.input_schema}
            for tool in self.tools
        ]
        return Chat.parse(
            {
                "messages": messages,
                # A last turn of the assistant's is the start of its reply.
                "continue_final_message": last["role"] == "assistant" and bool(last["content"]),
                "tools": [{"function": function} for function in functions],
                "tool_choice": self.tool_choice.for_chat(),
                "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
                "reasoning_effort": effort,
                "include_reasoning": not (self.thinking and self.thinking.display == "omitted"),
                "chat_template_kwargs": variables,
            }
        )


class MessagesBody(CountTokensBody, Options, RequestBody):
    unsupported: ClassVar[Unsupported] = CountTokensBody.unsupported | NOT_FOR_ONE_ANSWER

    max_tokens: Count
    stop_sequences: list[Phrase] = Field(default=[])
    output_format: OutputFormat | None = None  # the earlier name of output_config.format

    def to_request(self) -> FrontendRequest:
        return FrontendRequest(
            inputs=self.to_chat(),
            options=self,
            writer=WriterSpec(API_NAME, {"max_tokens": self.max_tokens}),
            clamps_max_tokens=True,
        )

    @model_validator(mode="after")
    def _accept_own_spellings(self) -> Self:
        self.stop = [*self.stop_sequences, *self.stop]
        if self.thinking and self.thinking.type == "enabled":
            self.thinking_token_budget = self.thinking.budget_tokens
        asked = self.output_config.format or self.output_format
        if asked and self.structured_outputs:
            raise RequestError(
                "give output_config.format or structured_outputs, not both", "output_config"
            )
        if asked:
            self.structured_outputs = StructuredOutputs(
                json=asked.schema_, origin="output_config.format"
            )
        return self
