"""A stored response's request has its images, so its stored items hold only their numbers."""

from collections.abc import Callable, Sequence
from typing import Any

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.images.parts import EarlierImage, ImagePart

STORED_IMAGE = "stored_image"


def with_numbers(items: list[Json], images: Sequence[ImagePart]) -> list[Json]:
    def store(part: Any) -> Any:
        is_image = isinstance(part, ImagePart)
        return {"type": STORED_IMAGE, "index": images.index(part)} if is_image else part

    return [map_parts(item, store) for item in items]


def with_images(items: list[Json], call: Call) -> list[Json]:
    """An image that was truncated away is left out."""
    by_index = {each.index: EarlierImage(call.model.key, each) for each in call.requests[0].images}

    def restore(part: Json) -> Any:
        if part["type"] != STORED_IMAGE:
            return part
        image = by_index.get(part["index"])
        return None if image is None else ImagePart(image, place="previous_response_id")

    return [map_parts(item, restore) for item in items]


def map_parts(item: Json, change: Callable[[Any], Any]) -> Json:
    lists = {name: item[name] for name in ("content", "output") if isinstance(item.get(name), list)}
    return item | {name: list(filter(None, map(change, parts))) for name, parts in lists.items()}
