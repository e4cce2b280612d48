"""A checkpoint's `response_template`, with which Transformers parses the model's replies."""

from typing import Any

import regex

from tailrace_gateway.frontend.formats.calls import CallForm
from tailrace_gateway.frontend.formats.patterns import END, any_of
from tailrace_gateway.frontend.formats.thoughts import ThoughtForm
from tailrace_gateway.frontend.formats.writing import WrittenCall, write_calls
from tailrace_shared.errors import StartupError, first_line

THOUGHT_FIELDS = "reasoning_content", "reasoning", "thinking"
PROBE_CALL = WrittenCall("probe", {"text": "a value"})
PROBE_THOUGHT = "a thought"


class ResponseTemplate:
    def __init__(self, template: dict[str, Any]) -> None:
        # Importing Transformers takes a while, and commands that load no model need none of it.
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            self._loaded = load_response_template(template)
        except (TypeError, ValueError) as error:
            raise StartupError(
                f"the tokenizer's response_template is invalid ({first_line(error)}): give "
                "--tool-call-parser and --reasoning-parser in its place"
            ) from error
        self._fields: dict[str, Any] = template["fields"]

    @property
    def thought(self) -> ThoughtForm | None:
        name = next((name for name in THOUGHT_FIELDS if name in self._fields), "")
        field = self._fields.get(name, {})
        if not pattern_of(field, "open"):
            return None
        return ThoughtForm(
            opening=literal_of(field, "open"),
            closing=literal_of(field, "close"),
            opening_pattern=pattern_of(field, "open"),
            closing_pattern=pattern_of(field, "close") or END,
        )

    @property
    def call(self) -> CallForm | None:
        field = self._fields.get("tool_calls", {})
        if not pattern_of(field, "open"):
            return None
        return CallForm(
            syntax="template",
            head_pattern=pattern_of(field, "open"),
            tail_pattern=pattern_of(field, "close") or END,
        )

    def reads_thought(self, form: ThoughtForm | None) -> bool:
        if not form:
            return False
        message = self._parse(form.opening + PROBE_THOUGHT + form.closing)
        return any(str(message.get(name)).strip() == PROBE_THOUGHT for name in THOUGHT_FIELDS)

    def reads_call(self, form: CallForm) -> bool:
        return self.parse_calls(write_calls(form, [PROBE_CALL]) + form.stop_token) == [PROBE_CALL]

    def parse_calls(self, text: str) -> list[WrittenCall]:
        """Return none if the text is not valid."""
        found = self._parse(text).get("tool_calls") or []
        try:
            functions = [call.get("function", call) for call in flatten(found)]
            return [WrittenCall(str(each["name"]), each.get("arguments", {})) for each in functions]
        except (AttributeError, KeyError):
            return []

    def _parse(self, text: str) -> dict[str, Any]:
        from transformers.utils.chat_parsing.response_parser import parse_response

        try:
            return parse_response(text, self._loaded, prefix="")
        except (KeyError, TypeError, ValueError, RecursionError):
            return {}


def flatten(value: Any) -> list[Any]:
    """A field that repeats and holds a list gives a list of lists."""
    if not isinstance(value, list):
        return [value]
    return [item for each in value for item in flatten(each)]


def literals_of(field: dict[str, Any], key: str) -> list[str]:
    literals = field.get(key, [])
    return [literals] if isinstance(literals, str) else literals


def literal_of(field: dict[str, Any], key: str) -> str:
    return next(iter(literals_of(field, key)), "")


def pattern_of(field: dict[str, Any], key: str) -> str:
    literals = sorted(literals_of(field, key), key=len, reverse=True)
    if literals:
        return any_of(regex.escape(each, literal_spaces=True) for each in literals)
    return str(field.get(f"{key}_pattern", ""))
