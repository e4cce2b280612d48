"""Puts a conversation's images where its chat template will write their placeholders."""

import re
from collections.abc import Sequence
from typing import Any

from tailrace_gateway.frontend.images.layouts import ImageLayout
from tailrace_gateway.frontend.images.parts import MARKER, ImagePart
from tailrace_gateway.frontend.templates.content_forms import (
    IMAGE_PART,
    ContentForms,
    Conversation,
)
from tailrace_gateway.frontend.templates.markers import split_marker


class ImagePlacer:
    """It serves one rendering. Afterwards `order` has the images as the prompt will show them."""

    def __init__(self, parts: Sequence[ImagePart], layout: ImageLayout) -> None:
        self.order: list[ImagePart] = []
        self._parts = {str(part): part for part in parts}
        self._layout = layout
        self._reserved = re.compile(f"{re.escape(layout.placeholder)}|{re.escape(layout.token)}")

    def __call__(self, conversation: Conversation, forms: ContentForms) -> Conversation:
        placed = [self._place(self._disarm(message), forms) for message in conversation]
        for part in self._parts.values():
            if part not in self.order:
                raise part.refusal("the model's chat template has no place for an image here")
        return placed

    def _disarm(self, value: Any) -> Any:
        """A placeholder that was typed as text stays text."""
        if isinstance(value, str):
            return self._reserved.sub(split_marker, value)
        if isinstance(value, list):
            return [self._disarm(member) for member in value]
        if isinstance(value, dict):
            return {key: self._disarm(member) for key, member in value.items()}
        return value

    def _place(self, message: dict[str, Any], forms: ContentForms) -> dict[str, Any]:
        content = message["content"]
        texts = [content] if isinstance(content, str) else [part["text"] for part in content]
        pieces = [piece for text in texts for piece in MARKER.split(text) if piece]
        images = [self._parts[piece] for piece in pieces if piece in self._parts]
        if not images:
            return message
        self.order += images
        role = message["role"]
        if forms.shows_images(role, self._layout.placeholder):
            parts = [
                IMAGE_PART if piece in self._parts else {"type": "text", "text": piece}
                for piece in pieces
            ]
            return message | {"content": parts}
        text = "".join(self._layout.inline if piece in self._parts else piece for piece in pieces)
        return message | {"content": forms[role].content(text)}
