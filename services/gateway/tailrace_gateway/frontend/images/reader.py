"""Checks and decodes a prompt's images, and makes of each what a request carries on the bus."""

import asyncio
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from PIL import Image, UnidentifiedImageError
from pydantic import ValidationError

from tailrace_gateway.frontend.images.layouts import (
    LAYOUTS,
    Expansion,
    ProcessorOptions,
    Spell,
)
from tailrace_gateway.frontend.images.parts import EarlierImage, ImagePart
from tailrace_gateway.frontend.images.sources import ImageSources, SourceError
from tailrace_gateway.frontend.limits.semaphore import WeightedSemaphore
from tailrace_gateway.settings import MediaSettings
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, StartupError, first_line
from tailrace_shared.images import pixels
from tailrace_shared.images.pixels import Size
from tailrace_shared.images.processors import load_image_processor
from tailrace_shared.v1 import events_pb2 as pb

TOO_LARGE = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
PNG_BYTES_PER_PIXEL = 2  # for a photo, roughly


class ReadImage(NamedTuple):
    message: pb.Image  # It has no spans yet.
    expansion: Expansion


class ImageReader:
    """It serves one model."""

    def __init__(self, checkpoint: Checkpoint, spell: Spell, settings: MediaSettings) -> None:
        # The import takes seconds. Done here, it does not delay errors that are found earlier.
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(checkpoint.config_path.parent, trust_remote_code=False)
        processor = load_image_processor(checkpoint)
        self.layout = LAYOUTS[config.model_type](config, processor, spell)
        self._model_key = checkpoint.key()
        self._resample = processor.resample
        self._max_images = checkpoint.max_images
        self._settings = settings
        self._sources = ImageSources(settings)
        self._pixels_in_progress = WeightedSemaphore()
        self._default_kwargs = json.loads(checkpoint.mm_processor_kwargs)
        try:
            self.options({})
        except RequestError as error:
            problem = error.message.removeprefix("mm_processor_kwargs")
            raise StartupError(f"--mm-processor-kwargs{problem}") from None

    def options(self, mm_processor_kwargs: Mapping[str, Any]) -> ProcessorOptions:
        options_class = self.layout.options_class
        try:
            return options_class.model_validate({**self._default_kwargs, **mm_processor_kwargs})
        except ValidationError as errors:
            error = errors.errors(include_input=False, include_url=False)[0]
            key = ".".join(map(str, error["loc"]))[:100]
            problem = error["msg"]
            if error["type"] == "extra_forbidden":
                problem = f"this model takes only {', '.join(options_class.model_fields)}"
            raise RequestError(
                f"mm_processor_kwargs: {key} is not supported: {problem}", "mm_processor_kwargs"
            ) from None

    def check_count(self, parts: Sequence[ImagePart]) -> None:
        if len(parts) > self._max_images:
            raise parts[self._max_images].refusal(
                f"a prompt may have at most {self._max_images} images (--limit-mm-per-prompt), "
                f"and this one has {len(parts)}"
            )

    async def read_all(
        self, parts: Sequence[ImagePart], options: ProcessorOptions, max_tokens: int
    ) -> list[ReadImage]:
        """The images may have `max_tokens` together."""
        images = []
        bytes_left = self._settings.max_image_bytes
        for part in parts:
            if isinstance(part.source, EarlierImage) and part.source.model_key == self._model_key:
                image = self._read_earlier(part.source.message)
            else:
                source = await self._load(part, bytes_left)
                bytes_left -= len(source) if isinstance(source, bytes) else 0
                image = await self._read(part, source, options, max_tokens)
            max_tokens -= image.expansion.num_tokens
            images.append(image)
        return images

    def _read_earlier(self, earlier: pb.Image) -> ReadImage:
        """It keeps its size and its digest, so that the prefix cache still has it."""
        sizes = [(each.width, each.height) for each in earlier.resizes]
        message = pb.Image(data=earlier.data, resizes=earlier.resizes, digest=earlier.digest)
        return ReadImage(message, self.layout.expand(sizes[-1]))

    async def _load(self, part: ImagePart, max_bytes: int) -> bytes | Image.Image:
        source = part.source.message.data if isinstance(part.source, EarlierImage) else part.source
        if isinstance(source, str):
            try:
                source = await self._sources.read(source, max_bytes)
            except SourceError as error:
                raise part.refusal(f"the image cannot be read: {error}") from None
        if isinstance(source, bytes) and len(source) > max_bytes:
            raise part.refusal(
                f"a prompt's images must have at most {self._settings.max_image_bytes} bytes "
                "together (--max-image-bytes)",
                TOO_LARGE,
            )
        return source

    async def _read(
        self,
        part: ImagePart,
        source: bytes | Image.Image,
        options: ProcessorOptions,
        max_tokens: int,
    ) -> ReadImage:
        image = await asyncio.to_thread(self._open, part, source, options, max_tokens)
        count = math.prod(image.size)
        await self._pixels_in_progress.acquire(count, limit=self._settings.max_image_pixels)
        # A thread runs on when its caller is cancelled, so its pixels count until it really ends.
        file = source if isinstance(source, bytes) else None
        task = asyncio.ensure_future(asyncio.to_thread(self._decode, part, image, file, options))
        task.add_done_callback(lambda _: self._pixels_in_progress.release(count))
        return await asyncio.shield(task)

    def _open(
        self,
        part: ImagePart,
        source: bytes | Image.Image,
        options: ProcessorOptions,
        max_tokens: int,
    ) -> Image.Image:
        """Refuse all that the header shows."""
        max_pixels = self._settings.max_image_pixels
        too_many = f"an image must have at most {max_pixels} pixels (--max-image-pixels)"
        try:
            image = pixels.open_image(source) if isinstance(source, bytes) else source
        except Image.DecompressionBombError:
            raise part.refusal(too_many, TOO_LARGE) from None
        except UnidentifiedImageError:
            raise part.refusal("the image is not a PNG, JPEG, WebP or GIF file") from None
        except Exception as error:  # Pillow's readers raise many kinds.
            raise broken(part, error) from None
        if image.width * image.height > max_pixels:
            raise part.refusal(f"{too_many}, not {image.width} by {image.height}", TOO_LARGE)
        final_size = self._resizes(part, image.size, options)[-1]
        count = self.layout.expand(final_size).num_tokens
        if count > max_tokens:
            raise part.refusal(
                f"the image takes {count} tokens, and the prompt has room for {max(0, max_tokens)} "
                "more: send fewer or smaller images (context_length_exceeded)"
            )
        return image

    def _resizes(self, part: ImagePart, size: Size, options: ProcessorOptions) -> list[Size]:
        try:
            sizes = self.layout.resizes(size, options, is_low_detail=part.is_low_detail)
        except (ValueError, ZeroDivisionError) as error:
            problem = f"the model cannot take an image of {size[0]} by {size[1]} pixels"
            raise part.refusal(f"{problem} ({first_line(error)})") from None
        if max(map(math.prod, sizes)) > self._settings.max_image_pixels:
            problem = f"the image would be resized to over {self._settings.max_image_pixels} pixels"
            raise part.refusal(f"{problem} (--max-image-pixels)", TOO_LARGE)
        return sizes

    def _decode(
        self, part: ImagePart, image: Image.Image, file: bytes | None, options: ProcessorOptions
    ) -> ReadImage:
        """A request carries the caller's file or the resized pixels, whichever is smaller."""
        try:
            rgb = pixels.to_rgb(image)
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise broken(part, error) from None
        sizes = self._resizes(part, rgb.size, options)
        final_pixels = math.prod(sizes[-1])
        may_be_smaller = file is None or len(file) > PNG_BYTES_PER_PIXEL * final_pixels
        if may_be_smaller and final_pixels < rgb.width * rgb.height:
            shrunk = pixels.to_png(pixels.resized(rgb, sizes, self._resample))
            if file is None or len(shrunk) < len(file):
                file = shrunk
                sizes = sizes[-1:]
        return ReadImage(
            to_message(file or pixels.to_png(rgb), sizes), self.layout.expand(sizes[-1])
        )


def to_message(file: bytes, sizes: Sequence[Size]) -> pb.Image:
    digest = hashlib.sha256(repr(list(sizes)).encode())
    digest.update(file)
    resizes = [pb.Image.Size(width=width, height=height) for width, height in sizes]
    return pb.Image(data=file, resizes=resizes, digest=digest.digest())


def broken(part: ImagePart, error: Exception) -> RequestError:
    return part.refusal(f"the image is broken ({first_line(error)})")
