"""Writes deltas as a response's items, and as the events that build them up."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.apis.responses.ids import item_id, response_id
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import (
    Delta,
    Part,
    Reasoning,
    ToolCall,
    continues,
    text_of,
)
from tailrace_shared.errors import RequestError

API_NAME = "responses"


class Kind(NamedTuple):
    item_type: str
    id_prefix: str
    text_type: str  # It names the events of the item's text.


MESSAGE = Kind("message", "msg", "output_text")
REASONING = Kind("reasoning", "rs", "reasoning_text")
FUNCTION_CALL = Kind("function_call", "fc", "function_call_arguments")


def kind_of(part: Part) -> Kind:
    if isinstance(part, str):
        return MESSAGE
    return REASONING if isinstance(part, Reasoning) else FUNCTION_CALL


class ResponsesWriter(ResponseWriter[Json]):
    """Its options hold `echoed`, the request's fields that a response repeats, and `input`."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._output: list[Json] = []  # the items that are done
        self._first_part: Part | None = None  # of the item that is open
        self._texts: list[str] = []  # of that item
        self._is_cut_short = False
        self._num_events = 0

    def whole(self, choices: Sequence[Delta]) -> Json:
        self.chunks(choices)
        response: Json = self.closing()[-1]["response"]
        return response

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        events = []
        for delta in deltas:
            self.usage.add(delta)
            self._is_cut_short = delta.finish_reason == "length"
            for part in delta.parts:
                if not continues(self._first_part, part):
                    events += self._close_item("completed") + self._open_item(part)
                text = text_of(part)
                if text:
                    self._texts.append(text)
                    events.append(self._text_event(kind_of(part), "delta", delta=text))
        return events

    def closing(self) -> list[Json]:
        status = "incomplete" if self._is_cut_short else "completed"
        events = self._open_item("") if self._first_part is None else []
        events += self._close_item(status)
        response = self._response(status) | {"usage": self._usage_json()}
        if self._is_cut_short:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(status, response=response)]

    def failure(self, error: RequestError) -> list[Json]:
        """The specification has the error's fields in the event. Clients look in `error`."""
        fields = {"code": "server_error", "message": error.message}
        nested = error_body(error)["error"] | fields
        event = self._event("", **fields, param=error.param, error=nested) | {"type": "error"}
        return [event, self._event("failed", response=self._response("failed") | {"error": fields})]

    def _open_item(self, part: Part) -> list[Json]:
        self._first_part = part
        self._texts = []
        kind = kind_of(part)
        item = self._item(part, "in_progress", text=None)
        events = [self._event("output_item.added", output_index=len(self._output), item=item)]
        if kind != FUNCTION_CALL:
            events.append(self._part_event(kind, "added", ""))
        return events

    def _close_item(self, status: str) -> list[Json]:
        part = self._first_part
        if part is None:
            return []
        kind = kind_of(part)
        text = "".join(self._texts)
        if isinstance(part, ToolCall):
            events = [self._text_event(kind, "done", name=part.name, arguments=text)]
        else:
            events = [
                self._text_event(kind, "done", text=text),
                self._part_event(kind, "done", text),
            ]
        item = self._item(part, status, text)
        events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        return events

    def _item(self, part: Part, status: str, text: str | None) -> Json:
        kind = kind_of(part)
        item: Json = {"id": self._item_id(kind), "type": kind.item_type, "status": status}
        if isinstance(part, ToolCall):
            return item | {"call_id": part.id, "name": part.name, "arguments": text or ""}
        item["content"] = [] if text is None else [content_part(kind, text)]
        own_fields: Json = {"role": "assistant"} if kind == MESSAGE else {"summary": []}
        return item | own_fields

    def _item_id(self, kind: Kind) -> str:
        return item_id(self.call, kind.id_prefix, len(self._output))

    def _text_event(self, kind: Kind, step: str, **fields: Any) -> Json:
        if kind == MESSAGE:
            fields["logprobs"] = []
        return self._event(f"{kind.text_type}.{step}", **self._place(kind), **fields)

    def _part_event(self, kind: Kind, step: str, text: str) -> Json:
        return self._event(
            f"content_part.{step}", **self._place(kind), part=content_part(kind, text)
        )

    def _place(self, kind: Kind) -> Json:
        place: Json = {"item_id": self._item_id(kind), "output_index": len(self._output)}
        return place if kind == FUNCTION_CALL else place | {"content_index": 0}

    def _event(self, name: str, /, **fields: Any) -> Json:
        self._num_events += 1
        return {"type": f"response.{name}", "sequence_number": self._num_events - 1, **fields}

    def _response(self, status: str) -> Json:
        return {
            "id": response_id(self.call),
            "object": "response",
            "created_at": self.options.created,
            "model": self.options.model_name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "usage": None,
            "store": bool(self.call.stream_id),
            **self.call.writer.options["echoed"],
        }

    def _usage_json(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def content_part(kind: Kind, text: str) -> Json:
    part: Json = {"type": kind.text_type, "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == MESSAGE else part
