"""Finds tool calls in a reply. It reads a character at a time, so splits cannot matter."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from tailrace_gateway.frontend.output.delta import Delta, ToolCall

# What may stand between an opener and the JSON: nothing, or Mistral's newer forms.
HEAD = re.compile(r"\s*(?:([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*)?")
LONGEST_HEAD = 400


class Format(NamedTuple):
    openers: tuple[str, ...]  # a bracket is the start of the JSON itself
    separators: tuple[str, ...] = ()  # are dropped after a call
    amid_text: bool = True


FORMATS = {
    "hermes": Format(("<tool_call>",), ("</tool_call>",)),
    "mistral": Format(("[TOOL_CALLS]",)),
    "llama3_json": Format(("<|python_tag|>", "{"), (";",), amid_text=False),
    "required": Format(("[",), amid_text=False),
}
MARKERS = "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>"
SIGNS_IN_TEMPLATES = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral", "ipython": "llama3_json"}


@dataclass(frozen=True)
class ToolParsing:
    format: str  # of FORMATS; or "named", where all of the text is the first name's arguments
    names: tuple[str, ...]
    parallel: bool = True
    short_ids: bool = False  # Mistral's templates take only ids of nine letters and digits


@dataclass(slots=True)
class Candidate:
    """Text that began with an opener."""

    start: int  # in the held text, past the opener
    json_start: int | None = None
    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def closes(self, character: str) -> bool:
        if self.escaped:
            self.escaped = False
        elif character == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self.escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")
        return not self.depth


class ToolCallParser:
    """A call is given out whole once it has parsed. What turns out not to be one stays text."""

    def __init__(self, parsing: ToolParsing, request_id: bytes) -> None:
        self.count = 0
        self._parsing, self._request_id = parsing, request_id
        self._held, self._has_text, self._after_call = "", False, False
        self._candidate: Candidate | None = None

    def feed(self, text: str, delta: Delta, *, last: bool) -> None:
        if self._parsing.format == "named":
            if self.count and text:
                delta.add_call(ToolCall(0, text))
            elif text:
                self._emit(self._parsing.names[0], text, delta)
            return
        for character in text:
            self._held += character
            if not self._candidate:
                self._look_for_opener(delta)
            if self._candidate and len(self._held) > self._candidate.start:
                self._follow(self._candidate, character, delta)
        if last and (self._held.strip() or not self._after_call):
            self._release(len(self._held), delta)

    def _look_for_opener(self, delta: Delta) -> None:
        form = FORMATS[self._parsing.format]
        while rest := self._held.lstrip():
            openers = form.openers if form.amid_text or not self._has_text else ()
            separators = form.separators if self._after_call else ()
            if rest in openers:
                self._candidate = Candidate(len(self._held) - (len(rest) == 1))
            elif rest in separators:
                self._held = ""
            elif not any(mark.startswith(rest) for mark in openers + separators):
                self._release(len(self._held) - len(rest) + 1, delta)
                continue
            return

    def _follow(self, candidate: Candidate, character: str, delta: Delta) -> None:
        if candidate.json_start is None:
            head = self._held[candidate.start : -1]
            if character == "{" or (character == "[" and not head.strip()):
                candidate.json_start = len(self._held) - 1
            elif len(head) < LONGEST_HEAD:
                return
        if candidate.json_start is not None and not candidate.closes(character):
            return
        if calls := self._parse(candidate):
            self._held, self._after_call = "", True
            for name, arguments in calls:
                self._emit(name, arguments, delta)
        else:
            self._release(len(self._held), delta)
        self._candidate = None

    def _parse(self, candidate: Candidate) -> list[tuple[str, str]]:
        if not (head := HEAD.fullmatch(self._held[candidate.start : candidate.json_start])):
            return []
        try:
            value = json.loads(self._held[candidate.json_start :])
            found = [{"name": head[1], "arguments": value}] if head[1] else value
            calls = list(map(read_call, found if isinstance(found, list) else [found]))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return []
        # With no tag before it, JSON may well be the answer itself.
        is_tagged = bool(self._held[: candidate.start].strip())
        return calls if is_tagged or all(name in self._parsing.names for name, _ in calls) else []

    def _emit(self, name: str, arguments: str, delta: Delta) -> None:
        if self._parsing.parallel or not self.count:
            digest = hashlib.sha256(b"%b:%d" % (self._request_id, self.count)).hexdigest()
            call_id = digest[:9] if self._parsing.short_ids else f"call_{digest[:24]}"
            delta.add_call(ToolCall(self.count, arguments, call_id, name))
            self.count += 1

    def _release(self, count: int, delta: Delta) -> None:
        delta.text += self._held[:count]
        self._held, self._has_text, self._after_call = self._held[count:], True, False


def read_call(call: Any) -> tuple[str, str]:
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Half a surrogate pair cannot be sent on, so it stays an escape.
    return call["name"].encode().decode(), arguments.encode(errors="backslashreplace").decode()
