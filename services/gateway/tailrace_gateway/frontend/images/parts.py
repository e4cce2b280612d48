"""An image as a caller gives it, in any API's spelling."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from tailrace_shared.errors import RequestError, first_line
from tailrace_shared.v1 import events_pb2


class EarlierImage(NamedTuple):
    """An image as a stored request carried it."""

    model_key: str
    message: events_pb2.Image


# A string is a URL, and bytes are a file's.
Source = str | bytes | Image.Image | EarlierImage

# For each type of part, the field that holds its image.
IMAGE_FIELDS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image": "image",
    "image_pil": "image_pil",
}
DETAILS = "auto", "low", "high", "original"
MARKER = re.compile("(\ufffc[0-9a-f]{16}\ufffc)")


class ImagePart(str):
    """Its text is a marker that no caller can guess.

    So it keeps its place while messages are joined and reshaped as strings.
    """

    source: Source
    is_low_detail: bool
    place: str  # where the caller put it, such as messages.0.content.1

    def __new__(cls, source: Any, detail: Any = None, place: str = "") -> Self:
        """Raises ValueError."""
        if detail is not None and detail not in DETAILS:
            raise ValueError(f"an image's detail must be one of {', '.join(DETAILS)}")
        part = super().__new__(cls, f"\ufffc{secrets.token_hex(8)}\ufffc")
        part.source = as_source(source)
        part.is_low_detail = detail == "low"
        part.place = place
        return part

    def refusal(self, problem: str, status: int = HTTPStatus.BAD_REQUEST) -> RequestError:
        return RequestError(f"{self.place}: {problem}", self.place.partition(".")[0], status)


class PromptImages(NamedTuple):
    parts: Sequence[ImagePart] = ()
    mm_processor_kwargs: Mapping[str, Any] = {}


NO_IMAGES = PromptImages()


def as_source(given: Any) -> Source:
    try:
        if isinstance(given, np.ndarray):
            return Image.fromarray(given)
        if isinstance(given, Image.Image):
            given.load()  # Several threads may read it later, and only one may decode it.
    except (OSError, TypeError, SyntaxError) as error:
        raise ValueError(f"the image cannot be read ({first_line(error)})") from error
    if not isinstance(given, Source):
        raise ValueError(f"an image must be given by its URL, not as {type(given).__name__}")
    return given


def parse_image_part(part: dict[str, Any]) -> ImagePart | None:
    """Return None if it is another kind of part."""
    kind = part.get("type") or next((each for each in IMAGE_FIELDS if each in part), None)
    if not isinstance(kind, str) or kind not in IMAGE_FIELDS:
        return None
    if part.get("file_id"):
        raise ValueError("an image's file_id is not supported: give a data URL")
    given = part.get(IMAGE_FIELDS[kind], part.get("url"))
    detail = part.get("detail")
    if isinstance(given, dict):
        detail = given.get("detail", detail)
        given = given.get("url")
    if given is None:
        raise ValueError(f"a part of type {kind!r} needs its {IMAGE_FIELDS[kind]}")
    return ImagePart(given, detail)


def find_images(parts: Iterable[Any], place: str) -> list[ImagePart]:
    """Return the images of a list of parts. Any that has no place yet gets its place here."""
    images = []
    for index, part in enumerate(parts):
        if isinstance(part, ImagePart):
            part.place = part.place or f"{place}.{index}"
            images.append(part)
    return images
