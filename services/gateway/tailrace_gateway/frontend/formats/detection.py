"""Finds a model's formats from the flags, its response_template and its chat template."""

from dataclasses import dataclass
from typing import Any

from tailrace_gateway.frontend.formats.calls import TOOL_FORMAT_SIGNS, TOOL_FORMATS, CallForm
from tailrace_gateway.frontend.formats.response_template import ResponseTemplate
from tailrace_gateway.frontend.formats.thoughts import (
    THOUGHT_FORMAT_SIGNS,
    THOUGHT_FORMATS,
    ThoughtForm,
)


@dataclass(frozen=True)
class ReplyFormat:
    """How a model writes its replies."""

    thought: ThoughtForm | None = None
    calls: tuple[CallForm, ...] = ()  # those that are parsed; a forced call has the first
    # The checkpoint's own, if its calls have a form that only this describes.
    response_template: dict[str, Any] | None = None


def find_format(
    chat_template: str,
    response_template: dict[str, Any] | None = None,
    *,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> ReplyFormat:
    thought = THOUGHT_FORMATS.get(reasoning_parser or thought_format_of(chat_template))
    calls = forms_of(tool_call_parser or tool_format_of(chat_template), chat_template)
    if not response_template or (tool_call_parser and reasoning_parser):
        return ReplyFormat(thought, calls)

    # Where one of our own forms agrees with it, that is used, since it can stream and be forced.
    described = ResponseTemplate(response_template)
    if not reasoning_parser and described.thought and not described.reads_thought(thought):
        known = filter(described.reads_thought, THOUGHT_FORMATS.values())
        thought = next(known, described.thought)
    if tool_call_parser or not described.call:
        return ReplyFormat(thought, calls)
    for forms in calls, *(forms_of(name, chat_template) for name in TOOL_FORMATS):
        if forms and described.reads_call(forms[0]):
            return ReplyFormat(thought, forms)
    return ReplyFormat(thought, (described.call,), response_template)


def thought_format_of(template: str) -> str:
    return next((name for name, sign in THOUGHT_FORMAT_SIGNS.items() if sign in template), "")


def tool_format_of(template: str) -> str:
    for name, signs in TOOL_FORMAT_SIGNS:
        if all(sign in template for sign in signs):
            return name
    return ""


def forms_of(tool_format: str, template: str) -> tuple[CallForm, ...]:
    forms = TOOL_FORMATS.get(tool_format, ())
    return tuple(sorted(forms, key=lambda form: form.sign not in template))
