"""Turns turns of content blocks into the messages of a chat."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.formats.writing import as_json
from tailrace_gateway.frontend.images.parts import ImagePart
from tailrace_gateway.frontend.input.body import Body
from tailrace_shared.errors import RequestError

NEEDED_FIELDS = {
    "text": ["text"],
    "image": ["source"],
    "thinking": ["thinking"],
    "redacted_thinking": [],  # Only the model that wrote it could read it.
    "tool_use": ["id", "name", "input"],
    "tool_result": ["tool_use_id"],
}
# Claude Code puts a line that changes with each request first, where it would spoil the cache.
BILLING_LINE = "x-anthropic-billing-header:"


def as_block_list(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ImageSource(Body):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Block(Body):
    """It has the fields of every type of block."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    content: Annotated[list["Block"], BeforeValidator(as_block_list)] = Field(default=[])
    is_error: bool = False
    source: ImageSource | None = None
    _place: str = ""  # in the request

    @model_validator(mode="before")
    @classmethod
    def _check_type(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = data.get("type")
        source = data.get("source")
        if kind == "document" and isinstance(source, dict) and source.get("type") == "text":
            texts = [data.get("title"), data.get("context"), source.get("data")]
            return {"type": "text", "text": "\n".join(map(str, filter(None, texts)))}
        if not isinstance(kind, str) or kind not in NEEDED_FIELDS:
            raise ValueError(f"a block of type {str(kind)[:100]!r} is not supported")
        for name in NEEDED_FIELDS[kind]:
            if data.get(name) is None:
                raise ValueError(f"a block of type {kind} needs its {name}")
        return data

    def set_place(self, place: str) -> None:
        self._place = place
        for index, block in enumerate(self.content):
            block.set_place(f"{place}.content.{index}")

    def as_text(self, within: str) -> str:
        """Return a text block's text, or an image's part."""
        if self.type == "text":
            return self.text
        if self.type != "image" or self.source is None or within == "system":
            raise misplaced(self, within)
        is_url = self.source.type == "url"
        url = self.source.url if is_url else f"data:;base64,{self.source.data}"
        return ImagePart(url, place=self._place)


Blocks = Annotated[
    list[Block], BeforeValidator(as_block_list, json_schema_input_type=str | list[Block])
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks


def to_messages(system: Sequence[Block], turns: Sequence[Turn]) -> list[Json]:
    """Neighbouring turns of one role are one turn."""
    for turn_index, turn in enumerate(turns):
        for index, block in enumerate(turn.content):
            block.set_place(f"messages.{turn_index}.content.{index}")
    messages: list[Json] = []
    system = [block for block in system if not block.text.startswith(BILLING_LINE)]
    if any(texts_of(system, "system")):
        messages.append({"role": "system", "content": content_of(texts_of(system, "system"))})
    for role, group in groupby(turns, key=lambda turn: turn.role):
        blocks = [block for turn in group for block in turn.content]
        if role == "assistant":
            messages.append(reply_message(blocks))
            continue
        messages += [result_message(block) for block in blocks if block.type == "tool_result"]
        others = [block for block in blocks if block.type != "tool_result"]
        if others or not blocks:
            messages.append({"role": role, "content": content_of(texts_of(others, role))})
    return messages


def reply_message(blocks: Sequence[Block]) -> Json:
    """Its texts were one text, with calls or thoughts between them."""
    calls = []
    for block in blocks:
        if block.type in ("tool_result", "image"):
            raise misplaced(block, "assistant")
        if block.type == "tool_use":
            function = {"name": block.name, "arguments": as_json(block.input)}
            calls.append({"id": block.id, "type": "function", "function": function})
    return {
        "role": "assistant",
        "content": "".join(block.text for block in blocks),
        "reasoning": "".join(block.thinking for block in blocks) or None,
        "tool_calls": calls,
    }


def result_message(block: Block) -> Json:
    texts = texts_of(block.content, "tool_result")
    text = "\n".join(texts)
    # Templates have no other way to say that a call failed.
    opening = "Error: " if block.is_error and not text.lower().startswith("error") else ""
    content: str | list[str] = opening + text
    if any(isinstance(each, ImagePart) for each in texts):
        content = [opening, *texts] if opening else texts
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def texts_of(blocks: Sequence[Block], place: str) -> list[str]:
    return [block.as_text(place) for block in blocks]


def content_of(texts: list[str]) -> str | list[str]:
    """Clients move `cache_control` by making a block of a string, which must change nothing."""
    return texts[0] if len(texts) == 1 and not isinstance(texts[0], ImagePart) else texts


def misplaced(block: Block, place: str) -> RequestError:
    return RequestError(f"{place} content cannot hold a block of type {block.type}", "messages")
