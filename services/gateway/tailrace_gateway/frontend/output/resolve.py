"""Decides, before a call is sent, how its tokens will be decoded and parsed."""

from typing import Literal

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.input.chat import Chat, Tool
from tailrace_gateway.frontend.input.sampling import eos_token_ids
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_gateway.frontend.output.parsers.reasoning import THINK_END, THINK_START
from tailrace_gateway.frontend.output.parsers.tool_calls import MARKERS, ToolParsing
from tailrace_gateway.frontend.request import FrontendRequest
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import ModelCard, Request

PROMPT_TAIL_TOKENS = 16  # enough to hold THINK_START and the whitespace after it


def resolve_tool_parsing(chat: Chat | None, model: Model) -> ToolParsing | None:
    """A forced call has the format that its grammar gives it. Any other has the model's own."""
    if not chat or chat.tool_choice == "none":
        return None
    names = tuple(tool.function.name for tool in chat.tools)
    if isinstance(chat.tool_choice, Tool):
        tool_format = "named"
        names = (chat.tool_choice.function.name,)
    elif chat.tool_choice == "required":
        tool_format = "required"
    elif model.tool_format:
        tool_format = model.tool_format
    else:
        raise RequestError(
            "tool_choice auto needs to know how this model writes calls: serve it with "
            "--tool-call-parser, or ask for required or a named tool",
            "tool_choice",
        )
    return ToolParsing(
        format=tool_format,
        names=names,
        parallel=chat.parallel_tool_calls,
        short_ids=model.tool_format == "mistral",
    )


def resolve_detokenize_options(
    request: FrontendRequest,
    model: Model,
    card: ModelCard,
    *,
    first: Request,
    tools: ToolParsing | None,
) -> DetokenizeOptions:
    """`first` is the call's first request on the bus."""
    options = request.options
    reasoning = reasoning_mode(model, first) if request.chat else "off"
    markers: list[str] = []
    if tools:
        markers += MARKERS
    if reasoning != "off":
        markers += [THINK_START, THINK_END]
    return DetokenizeOptions(
        stop=options.stop,
        stop_token_ids=frozenset(first.sampling.stop_token_ids),
        eos_token_ids=eos_token_ids(model, card),
        min_tokens=options.min_tokens,
        include_stop=options.include_stop_str_in_output,
        skip_special_tokens=options.skip_special_tokens,
        marker_ids=frozenset(model.tokenizer.ids_of(*markers)),
        reasoning=reasoning,
        tools=tools,
        drops_leading_space=begins_a_text(request, first) and model.tokenizer.marks_first_word,
    )


def begins_a_text(request: FrontendRequest, first: Request) -> bool:
    """A completion goes on from its prompt, and what a grammar allows must stay as it is."""
    chat = request.chat
    return bool(chat and not chat.continue_final_message and not first.sampling.grammar)


def reasoning_mode(model: Model, first: Request) -> Literal["off", "on", "opened"]:
    if not model.parses_reasoning:
        return "off"
    if first.sampling.grammar and not first.sampling.thinking:
        return "off"  # The grammar constrains the whole reply, so there can be no thought.
    prompt_tail = model.tokenizer.decode(first.prompt[-PROMPT_TAIL_TOKENS:])
    return "opened" if prompt_tail.rstrip().endswith(THINK_START) else "on"
