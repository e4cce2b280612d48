"""Decides, before a call is sent, how its tokens will be decoded and parsed."""

from collections.abc import Sequence

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.formats.calls import MISTRAL
from tailrace_gateway.frontend.formats.parameters import parameter_types
from tailrace_gateway.frontend.formats.thoughts import ThoughtForm
from tailrace_gateway.frontend.grammars.build import Grammar
from tailrace_gateway.frontend.grammars.thoughts import ThoughtPlan
from tailrace_gateway.frontend.input.chat import Chat, Tool
from tailrace_gateway.frontend.input.sampling import eos_token_ids
from tailrace_gateway.frontend.output.detokenizer import DetokenizeOptions
from tailrace_gateway.frontend.output.parsers.calls import CallParsing
from tailrace_gateway.frontend.output.parsers.reply import ReplyParsing
from tailrace_gateway.frontend.request import FrontendRequest
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import ModelCard, SamplingParams

PROMPT_TAIL_TOKENS = 16  # enough to hold a thought's marker and the whitespace after it


def check_tool_choice(chat: Chat | None, model: Model) -> None:
    if chat and chat.tool_choice == "auto" and not model.tokenizer.reply_format.calls:
        raise RequestError(
            "tool_choice auto needs to know how this model writes calls: serve it with "
            "--tool-call-parser, or ask for required or a named tool",
            "tool_choice",
        )


def plan_thought(
    request: FrontendRequest, model: Model, prompt: Sequence[int]
) -> ThoughtPlan | None:
    """Only the prompt's very end counts, since a tag anywhere else is not the reply's."""
    chat = request.chat
    form = model.tokenizer.reply_format.thought
    budget = request.options.thinking_token_budget
    if budget is not None and not chat:
        raise RequestError("thinking_token_budget is only for chats", "thinking_token_budget")
    if not (chat and form):
        return None
    if chat.continue_final_message:
        is_open = ends_in_thought(chat.messages[-1].content, form)
        return ThoughtPlan(form, "inside" if is_open else "after", budget)

    tail = model.tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:]).rstrip()
    if form.closing and tail.endswith(form.closing):
        return ThoughtPlan(form, "after")
    is_open = bool(form.opening) and tail.endswith(form.opening.rstrip())
    # The template has not turned thinking off, so a grammar does, if it can tell a thought's start.
    if chat.reasoning_effort == "none" and not request.options.min_tokens:
        is_token = form.opening.startswith(tuple(model.tokenizer.added_token_ids))
        budget = 0 if is_open or is_token else budget
    return ThoughtPlan(form, "inside" if is_open else "before", budget)


def ends_in_thought(text: str, form: ThoughtForm) -> bool:
    return text.lstrip().startswith(form.opening.rstrip()) and form.closing not in text


def resolve_reply_parsing(
    chat: Chat | None, model: Model, thought: ThoughtPlan | None, grammar: Grammar
) -> ReplyParsing | None:
    if thought and thought.state == "after" and grammar.text and not thought.form.has_messages:
        thought = None  # What the grammar allows is all the answer, whatever it looks like.
    calls = resolve_call_parsing(chat, model, grammar) if chat else None
    if not chat or not (thought or calls):
        return None
    return ReplyParsing(
        thought=thought.form if thought else None,
        is_thought_open=bool(thought and thought.state == "inside"),
        includes_reasoning=chat.include_reasoning,
        calls=calls,
    )


def resolve_call_parsing(chat: Chat, model: Model, grammar: Grammar) -> CallParsing | None:
    if chat.tool_choice == "none":
        return None
    own = model.tokenizer.reply_format
    return CallParsing(
        forms=(grammar.call_form,) if grammar.call_form else own.calls,
        tools={each.name: parameter_types(each.parameters) for each in chat.callable_functions},
        parallel=chat.parallel_tool_calls,
        only_at_start=grammar.binds_answer,
        is_named=isinstance(chat.tool_choice, Tool),
        short_ids=MISTRAL in own.calls,
        response_template=own.response_template,
    )


def resolve_detokenize_options(
    request: FrontendRequest,
    model: Model,
    card: ModelCard,
    *,
    sampling: SamplingParams,
    reply: ReplyParsing | None,
    grammar: Grammar,
) -> DetokenizeOptions:
    options = request.options
    chat = request.chat
    # A completion goes on from its prompt, and what a grammar allows must stay as it is.
    begins_a_text = bool(chat and not chat.continue_final_message and not grammar.binds_answer)
    return DetokenizeOptions(
        stop=options.stop,
        stop_token_ids=frozenset(sampling.stop_token_ids),
        eos_token_ids=eos_token_ids(model, card),
        min_tokens=options.min_tokens,
        include_stop=options.include_stop_str_in_output,
        skip_special_tokens=options.skip_special_tokens,
        marker_ids=model.tokenizer.special_ids_in(markup_of(reply)) if reply else frozenset(),
        drops_leading_space=begins_a_text and model.tokenizer.marks_first_word,
        reply=reply,
    )


def markup_of(reply: ReplyParsing) -> str:
    texts = [reply.thought.markup] if reply.thought else []
    if reply.calls:
        texts += [form.markup for form in reply.calls.forms]
        texts.append(str(reply.calls.response_template or "").replace("\\", ""))
    return " ".join(texts)
