"""Turns a conversation or a prompt, with its images, into token ids and the images' spans."""

import asyncio
from collections.abc import Sequence

from tailrace_gateway.frontend.catalog import Catalog, Model
from tailrace_gateway.frontend.images import spans
from tailrace_gateway.frontend.images.parts import ImagePart, PromptImages
from tailrace_gateway.frontend.images.placement import ImagePlacer
from tailrace_gateway.frontend.images.reader import ImageReader, ReadImage
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.long_texts import encode
from tailrace_gateway.frontend.input.options import Prompt
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.v1.events_pb2 import Image


def reader_for(model: Model, parts: Sequence[ImagePart]) -> ImageReader:
    if model.images is None:
        raise parts[0].refusal(f"{model.names[0]} takes no images, because {model.why_no_images}")
    model.images.check_count(parts)
    return model.images


def check_reads_images(
    catalog: Catalog, model: Model, parts: Sequence[ImagePart], caller: Caller
) -> None:
    """A record from Kafka waits for an engine with a tower, since a refusal would lose it."""
    reader_for(model, parts)
    if caller.transport != "kafka" and not catalog.reads_images(model):
        raise parts[0].refusal(
            f"{model.names[0]} takes no images, because its engines run without its vision tower"
        )


class ImagePromptTokenizer:
    def __init__(
        self,
        model: Model,
        images: PromptImages,
        limits: LimitSettings,
        *,
        add_special_tokens: bool,
        max_tokens: int | None = None,
    ) -> None:
        """The images may have `max_tokens` together, or else as many as can be tokenized."""
        self._reader = reader_for(model, images.parts)
        self._layout = self._reader.layout
        self._options = self._reader.options(images.mm_processor_kwargs)
        self._parts = images.parts
        self._tokenizer = model.tokenizer
        self._limits = limits
        self._add_special_tokens = add_special_tokens
        self._max_tokens = max_tokens or limits.max_tokenize_bytes // len(self._layout.token)

    async def tokenize(self, prompt: Chat | Prompt) -> tuple[list[int], list[Image]]:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        order = self._parts
        if isinstance(prompt, Chat):
            placer = ImagePlacer(self._parts, self._layout)
            prompt = await asyncio.to_thread(self._tokenizer.render, prompt, placer)
            order = placer.order
        if isinstance(prompt, str):
            placeholder = self._layout.placeholder
            spans.check_placeholders(prompt.count(placeholder), len(order), placeholder, param)
            images = await self._read(order)
            text = spans.expand_text(prompt, placeholder, images)
            [token_ids] = await self._encode([text], param, self._add_special_tokens)
        else:
            images = await self._read(order)
            token_ids = await self._expand_tokens(prompt, images)
        spans.set_spans(token_ids, self._layout.token_id, images, param)
        return token_ids, [image.message for image in images]

    async def _read(self, order: Sequence[ImagePart]) -> list[ReadImage]:
        images = await self._reader.read_all(order, self._options, self._max_tokens)
        for part, image in zip(order, images, strict=True):
            image.message.index = self._parts.index(part)
        return images

    async def _expand_tokens(self, token_ids: list[int], images: list[ReadImage]) -> list[int]:
        """Token ids that came from Transformers' processor are expanded already."""
        if token_ids.count(self._layout.token_id) > len(images):
            return token_ids
        placeholder = self._layout.placeholder
        placeholder_id = self._tokenizer.added_token_ids[placeholder]
        count = token_ids.count(placeholder_id)
        spans.check_placeholders(count, len(images), placeholder, "prompt")
        texts = [image.expansion.text for image in images]
        expansions = await self._encode(texts, "prompt", add_special_tokens=False)
        return spans.expand_tokens(token_ids, placeholder_id, expansions)

    async def _encode(
        self, texts: list[str], param: str, add_special_tokens: bool
    ) -> list[list[int]]:
        return await encode(
            self._tokenizer, texts, self._limits, param=param, add_special_tokens=add_special_tokens
        )
