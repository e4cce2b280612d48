"""Writes deltas as a message's content blocks, and as the events that build them up."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

import orjson

from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import (
    Delta,
    Part,
    Reasoning,
    ToolCall,
    continues,
    text_of,
)


class MessageWriter(ResponseWriter[Json]):
    """A stream begins with its first token, since `message_start` says how much was cached."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._has_begun = False
        self._has_calls = False
        self._first_part: Part | None = None  # of the block that is open
        self._index = -1  # of that block
        self._thought_hash = hashlib.sha256()
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self, choices: Sequence[Delta]) -> Json:
        [choice] = choices
        self._count(choice)
        return self._message([whole_block(part) for part in choice.parts])

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        events = []
        for delta in deltas:
            self._count(delta)
            if not self._has_begun:
                self._has_begun = True
                message = self._message([]) | dict.fromkeys(self._ending)
                events.append({"type": "message_start", "message": message})
            for part in delta.parts:
                if not continues(self._first_part, part):
                    events += self._close_block() + self._open_block(part)
                if text_of(part):
                    events.append(self._block_event("delta", delta=self._block_delta(part)))
        return events

    def closing(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending, "usage": self._usage_json()}
        return [*self._close_block(), ending, {"type": "message_stop"}]

    def _count(self, delta: Delta) -> None:
        self.usage.add(delta)
        self._has_calls |= any(isinstance(part, ToolCall) for part in delta.parts)
        if delta.finish_reason:
            reason = self._stop_reason(delta)
            sequence = delta.stop_reason if reason == "stop_sequence" else None
            self._ending = {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self, delta: Delta) -> str:
        if delta.finish_reason == "length":
            is_early = self.usage.completion_tokens < self.call.writer.options["max_tokens"]
            return "model_context_window_exceeded" if is_early else "max_tokens"
        if isinstance(delta.stop_reason, str):
            return "stop_sequence"
        return "tool_use" if self._has_calls else "end_turn"

    def _open_block(self, part: Part) -> list[Json]:
        self._first_part = part
        self._index += 1
        self._thought_hash = hashlib.sha256()
        if isinstance(part, ToolCall):
            block = tool_use_block(part, {})
        elif isinstance(part, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        return [self._block_event("start", content_block=block)]

    def _close_block(self) -> list[Json]:
        if self._first_part is None:
            return []
        events = []
        if isinstance(self._first_part, Reasoning):
            signature = {"type": "signature_delta", "signature": self._thought_hash.hexdigest()}
            events.append(self._block_event("delta", delta=signature))
        return [*events, self._block_event("stop")]

    def _block_delta(self, part: Part) -> Json:
        if isinstance(part, ToolCall):
            return {"type": "input_json_delta", "partial_json": part.arguments}
        if isinstance(part, Reasoning):
            self._thought_hash.update(part.text.encode())
            return {"type": "thinking_delta", "thinking": part.text}
        return {"type": "text_delta", "text": part}

    def _block_event(self, step: str, **fields: Any) -> Json:
        return {"type": f"content_block_{step}", "index": self._index, **fields}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self.options.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.options.model_name,
            "content": content,
            **self._ending,
            "usage": self._usage_json(),
        }

    def _usage_json(self) -> Json:
        """The three counts of input add up to the prompt's tokens."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def whole_block(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return tool_use_block(part, tool_input(part.arguments))
    if isinstance(part, Reasoning):
        # Clients drop a thought that has no signature. We never check it.
        signature = hashlib.sha256(part.text.encode()).hexdigest()
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return {"type": "text", "text": part}


def tool_use_block(call: ToolCall, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def tool_input(arguments: str) -> object:
    """It must be an object, so a broken call's text is put in one."""
    with contextlib.suppress(orjson.JSONDecodeError):
        if isinstance(orjson.loads(arguments), dict):
            return orjson.Fragment(arguments.replace("\n", " "))  # which keeps long numbers exact
    return {"INVALID_JSON": arguments}
