"""Writes tool calls as a model would, for a chat template that cannot."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace_gateway.frontend.formats.calls import GEMMA_QUOTE, NAME, ArgumentTags, CallForm


class WrittenCall(NamedTuple):
    name: str
    arguments: Any  # parsed JSON


def write_calls(form: CallForm, calls: Sequence[WrittenCall]) -> str:
    texts = [
        form.head.replace(NAME, call.name) + write_body(form, call) + form.tail for call in calls
    ]
    joined = f"[{', '.join(texts)}]" if form.is_list else form.separator.join(texts)
    return form.opening + joined + form.closing


def write_body(form: CallForm, call: WrittenCall) -> str:
    if form.syntax == "envelope":
        return as_json({"name": call.name, form.arguments_key: call.arguments})
    if form.syntax == "json" or not isinstance(call.arguments, dict):
        return as_json(call.arguments)
    arguments = call.arguments.items()
    if form.tags:
        return "".join(write_tagged(form.tags, key, value) for key, value in arguments)
    if form.syntax == "python":
        return "(" + ", ".join(f"{key}={as_json(value)}" for key, value in arguments) + ")"
    return write_gemma(call.arguments)


def write_tagged(tags: ArgumentTags, key: str, value: Any) -> str:
    text = value if isinstance(value, str) else as_json(value)
    padded = tags.padding + text + tags.padding
    return tags.head.replace(NAME, key) + padded + tags.tail + tags.separator


def write_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{write_gemma(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else as_json(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
