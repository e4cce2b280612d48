"""Expands a prompt's placeholders, and finds the tokens that each image's features will replace."""

from collections.abc import Sequence
from itertools import islice

from tailrace_gateway.frontend.images.reader import ReadImage
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import Image


def check_placeholders(count: int, num_images: int, placeholder: str, param: str) -> None:
    if count != num_images:
        raise RequestError(
            f"the prompt must have {placeholder} once for each of its {num_images} images, not "
            f"{count} times",
            param,
        )


def expand_text(text: str, placeholder: str, images: Sequence[ReadImage]) -> str:
    first, *others = text.split(placeholder)
    return first + "".join(
        image.expansion.text + after for image, after in zip(images, others, strict=True)
    )


def expand_tokens(
    token_ids: Sequence[int], placeholder_id: int, expansions: Sequence[Sequence[int]]
) -> list[int]:
    remaining = iter(expansions)
    expanded: list[int] = []
    for token_id in token_ids:
        expanded += next(remaining) if token_id == placeholder_id else [token_id]
    return expanded


def set_spans(
    token_ids: Sequence[int], image_token_id: int, images: Sequence[ReadImage], param: str
) -> None:
    positions = [index for index, each in enumerate(token_ids) if each == image_token_id]
    expected = sum(image.expansion.num_tokens for image in images)
    if len(positions) != expected:
        raise RequestError(
            f"the prompt has {len(positions)} image tokens, but its images take {expected}", param
        )
    remaining = iter(positions)
    for message, expansion in images:
        message.columns = expansion.columns
        spans = message.spans
        for position in islice(remaining, expansion.num_tokens):
            if spans and spans[-1].start + spans[-1].length == position:
                spans[-1].length += 1
            else:
                spans.add(start=position, length=1)


def truncate(images: Sequence[Image], kept: range) -> tuple[range, list[Image]]:
    """An image stays whole, with a token after it, or not at all. Return what is left of both."""
    start = kept.start
    stop = kept.stop
    whole = []
    for image in images:
        first = image.spans[0].start
        end = image.spans[-1].start + image.spans[-1].length
        if first < kept.start:
            start = max(start, end)
        elif end >= kept.stop:
            stop = min(stop, first)
        else:
            whole.append(image)
    for image in whole:
        for span in image.spans:
            span.start -= start
    return range(start, stop), whole
