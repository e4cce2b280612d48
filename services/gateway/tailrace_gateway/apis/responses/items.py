"""Turns input items into the messages of a chat."""

from typing import Annotated, Any

from pydantic import Field, WrapValidator, model_validator

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.images.parts import ImagePart, find_images
from tailrace_gateway.frontend.input.body import Body
from tailrace_gateway.frontend.input.chat import join_parts, parts_of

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

    def name_images(self, place: str) -> None:
        """Give them their places. Only a caller's message and a call's output may hold images."""
        is_callers = self.type == "message" and self.role != "assistant"
        allowed = {
            "content": is_callers,
            "output": self.type == "function_call_output",
            "summary": False,
        }
        for name, is_allowed in allowed.items():
            found = find_images(parts_of(getattr(self, name)), f"{place}.{name}")
            if found and not is_allowed:
                raise found[0].refusal("an image is not supported in a reply")

    def to_json(self) -> Json:
        """Content that came in parts stays so, since some templates read each."""
        fields = self.model_dump(exclude_defaults=True, exclude={"id"})
        fields |= {name: getattr(self, name) for name in NEEDED_FIELDS[self.type]}
        if parts_of(self.content):
            fields["content"] = parts_to_json(self.content)
        if any(isinstance(part, ImagePart) for part in parts_of(self.output)):
            fields["output"] = parts_to_json(self.output)
        return fields


def parts_to_json(content: str) -> list[Json | ImagePart]:
    return [
        part if isinstance(part, ImagePart) else {"type": "text", "text": part}
        for part in parts_of(content)
    ]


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
