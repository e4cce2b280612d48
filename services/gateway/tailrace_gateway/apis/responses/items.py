"""Turns input items into the messages of a chat."""

from typing import Annotated, Any

from pydantic import Field, WrapValidator, model_validator

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.input.body import Body
from tailrace_gateway.frontend.input.chat import join_parts

Text = Annotated[str, WrapValidator(join_parts)]

NEEDED_FIELDS = {
    "message": ["role", "content"],
    "function_call": ["call_id", "name", "arguments"],
    "function_call_output": ["call_id", "output"],
    "reasoning": [],
    "item_reference": ["id"],
}


class Item(Body):
    """It has the fields of every type of item."""

    type: str = "message"
    id: str = ""
    role: str = Field(default="user", min_length=1)
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Text = ""

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = data.get("type") or (
            "item_reference" if data.keys() <= {"id", "type"} else "message"
        )
        if not isinstance(kind, str) or kind not in NEEDED_FIELDS:
            raise ValueError(f"an item of type {str(kind)[:100]!r} is not supported")
        for name in NEEDED_FIELDS[kind]:
            if data.get(name) is None:
                raise ValueError(f"an item of type {kind} needs its {name}")
        return data | {"type": kind}

    def to_json(self) -> Json:
        """As it is stored. Content that came in parts stays so, since some templates read each."""
        fields = self.model_dump(exclude_defaults=True, exclude={"id"})
        fields |= {name: getattr(self, name) for name in NEEDED_FIELDS[self.type]}
        parts = getattr(self.content, "parts", None)
        if parts:
            fields["content"] = [{"type": "text", "text": text} for text in parts]
        return fields


def to_messages(items: list[Json]) -> list[Json]:
    """A reply's thought, text and calls are separate items, and one message."""
    messages: list[Json] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            )
        elif kind == "message" and item["role"] != "assistant":
            messages.append({"role": item["role"], "content": item["content"]})
        else:
            if not messages or not continues_reply(messages[-1], kind):
                messages.append({"role": "assistant"})
            add_to_reply(messages[-1], kind, item)
    return messages


def continues_reply(message: Json, kind: str) -> bool:
    if message["role"] != "assistant":
        return False
    # Two texts in a row are two replies. But nothing may come between a call and its result.
    return kind == "function_call" or "tool_calls" in message or "content" not in message


def add_to_reply(reply: Json, kind: str, item: Json) -> None:
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"id": item["call_id"], "type": "function", "function": function}
        reply.setdefault("tool_calls", []).append(call)
        return
    key = "content" if kind == "message" else "reasoning"
    content = item.get("content") or item.get("summary", "")
    if not isinstance(content, str):
        content = "\n".join(part["text"] for part in content)
    reply[key] = reply.get(key, "") + content
