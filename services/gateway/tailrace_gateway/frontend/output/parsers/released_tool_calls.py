"""Finds tool calls as release 920afdb did, so that its streams resume with the same events."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from tailrace_gateway.frontend.output.delta import Delta, ToolCall

# The header is what stands between an opener and the JSON. It is blank, except that Mistral's
# newer models put the tool's name there.
HEADER = re.compile(r"\s*(?:(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*)?")
MAX_HEADER_LENGTH = 400


class ToolFormat(NamedTuple):
    """How a model marks its tool calls."""

    openers: tuple[str, ...]  # Each is a tag, or else the bracket that starts the JSON itself.
    separators: tuple[str, ...] = ()  # These are dropped when they follow a call.
    may_follow_text: bool = True


FORMATS = {
    "hermes": ToolFormat(openers=("<tool_call>",), separators=("</tool_call>",)),
    "mistral": ToolFormat(openers=("[TOOL_CALLS]",)),
    "llama3_json": ToolFormat(
        openers=("<|python_tag|>", "{"), separators=(";",), may_follow_text=False
    ),
    # What the grammar for a tool_choice of "required" makes any model write.
    "required": ToolFormat(openers=("[",), may_follow_text=False),
}
FORMAT_BY_TEMPLATE_TEXT = {
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "ipython": "llama3_json",
}


def detect_tool_format(chat_template: str) -> str | None:
    for text, tool_format in FORMAT_BY_TEMPLATE_TEXT.items():
        if text in chat_template:
            return tool_format
    return None


@dataclass(frozen=True)
class ToolParsing:
    """It is stored with a resumable call, so never rename a field, and give a new one a default."""

    format: str  # a key of FORMATS; or "named", where the whole reply is names[0]'s arguments
    names: tuple[str, ...]
    parallel: bool = True  # If it is False, every call after the first is dropped.
    short_ids: bool = False  # Mistral's templates take only ids of nine letters and digits.


@dataclass(slots=True)
class Candidate:
    """Text that began with an opener, and may be a call. Its indexes are into the held text."""

    header_start: int
    json_start: int | None = None
    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def ends_with(self, character: str) -> bool:
        """Take the JSON's next character, and say whether it closes the outermost bracket."""
        if self.escaped:
            self.escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.escaped = character == "\\"
        elif character in "{[":
            self.depth += 1
        elif character in "}]":
            self.depth -= 1
        return self.depth == 0


class ToolCallParser:
    """Holds text back while it may be a call. What turns out not to be one is given out as text.

    A call is given out whole, once it has parsed. Only a named tool's arguments stream.
    """

    def __init__(self, parsing: ToolParsing, request_id: bytes) -> None:
        self._parsing = parsing
        self._request_id = request_id
        self._num_calls = 0
        self._held = ""
        self._has_text = False
        self._is_after_call = False
        self._candidate: Candidate | None = None

    def feed(self, text: str, delta: Delta) -> None:
        """Add to `delta` the parts that are now certain, and correct its finish reason."""
        if self._parsing.format == "named":
            self._feed_arguments(text, delta)
            return
        for character in text:
            self._held += character
            if not self._candidate:
                self._look_for_opener(delta)
            if self._candidate and len(self._held) > self._candidate.header_start:
                self._follow_candidate(self._candidate, character, delta)
        if delta.finish_reason:
            self._finish(delta)

    def _feed_arguments(self, text: str, delta: Delta) -> None:
        if not text:
            return
        if self._num_calls:
            delta.add(ToolCall(index=0, arguments=text))
        else:
            self._add_call(self._parsing.names[0], text, delta)

    def _finish(self, delta: Delta) -> None:
        is_space_after_call = self._is_after_call and not self._held.strip()
        if self._held and not is_space_after_call:
            self._release_text(len(self._held), delta)
        if delta.finish_reason == "stop" and self._num_calls:
            delta.finish_reason = "tool_calls"

    def _look_for_opener(self, delta: Delta) -> None:
        """Release held text until what remains is blank or could start an opener or a separator."""
        tool_format = FORMATS[self._parsing.format]
        while rest := self._held.lstrip():
            may_open = tool_format.may_follow_text or not self._has_text
            openers = tool_format.openers if may_open else ()
            separators = tool_format.separators if self._is_after_call else ()
            if rest in openers:
                header_start = len(self._held)
                if rest in ("{", "["):
                    header_start -= 1  # The bracket belongs to the JSON.
                self._candidate = Candidate(header_start)
                return
            if rest in separators:
                self._held = ""
                return
            if any(marker.startswith(rest) for marker in openers + separators):
                return
            num_spaces = len(self._held) - len(rest)
            self._release_text(num_spaces + 1, delta)

    def _follow_candidate(self, candidate: Candidate, character: str, delta: Delta) -> None:
        """Take the next character. The candidate ends with its JSON, or with too long a header."""
        if candidate.json_start is None:
            header = self._held[candidate.header_start : -1]
            if character == "{" or (character == "[" and not header.strip()):
                candidate.json_start = len(self._held) - 1
            elif len(header) < MAX_HEADER_LENGTH:
                return
        if candidate.json_start is not None and not candidate.ends_with(character):
            return
        calls = self._parse(candidate)
        if calls:
            self._held = ""
            self._is_after_call = True
            for name, arguments in calls:
                self._add_call(name, arguments, delta)
        else:
            self._release_text(len(self._held), delta)
        self._candidate = None

    def _parse(self, candidate: Candidate) -> list[tuple[str, str]]:
        """The name and arguments of each call in the held text, or nothing if it is not valid."""
        header = HEADER.fullmatch(self._held[candidate.header_start : candidate.json_start])
        if not header:
            return []
        try:
            value = json.loads(self._held[candidate.json_start :])
            if header["name"]:
                value = {"name": header["name"], "arguments": value}
            values = value if isinstance(value, list) else [value]
            calls = [read_call(each) for each in values]
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return []
        # With no tag before it, JSON may well be the answer itself, unless it names known tools.
        has_tag = bool(self._held[: candidate.header_start].strip())
        if has_tag or all(name in self._parsing.names for name, _ in calls):
            return calls
        return []

    def _add_call(self, name: str, arguments: str, delta: Delta) -> None:
        if self._num_calls and not self._parsing.parallel:
            return
        # The id comes from the request's, so that a resumed stream gives the same one.
        digest = hashlib.sha256(b"%b:%d" % (self._request_id, self._num_calls)).hexdigest()
        call_id = digest[:9] if self._parsing.short_ids else f"call_{digest[:24]}"
        delta.add(ToolCall(index=self._num_calls, arguments=arguments, id=call_id, name=name))
        self._num_calls += 1

    def _release_text(self, length: int, delta: Delta) -> None:
        delta.add(self._held[:length])
        self._held = self._held[length:]
        self._has_text = True
        self._is_after_call = False


def read_call(call: Any) -> tuple[str, str]:
    """Return a call's name, and its arguments as JSON text. Raise if it is not a call."""
    name = call["name"].encode().decode()  # This raises unless the name is valid Unicode text.
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Half of a surrogate pair cannot be sent as UTF-8, so it stays an escape.
    return name, arguments.encode(errors="backslashreplace").decode()
