"""Turns an image file into the pixels that a viewer would show, the same way in every process."""

import contextlib
import io
import struct
from collections.abc import Iterable

import numpy as np
from PIL import ExifTags, Image

Size = tuple[int, int]  # the width and the height

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
WHITE = 255, 255, 255
# By EXIF orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on odd ones.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes) -> Image.Image:
    """Read only the file's header."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def to_rgb(image: Image.Image) -> Image.Image:
    """Return an upright copy with no metadata. What was transparent is white."""
    image.load()
    turn = None
    with contextlib.suppress(SyntaxError, ValueError, struct.error):  # viewers skip broken EXIF too
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith("I"):
        image = from_16_bit_grey(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, WHITE)
        image = Image.alpha_composite(background, image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {}
    return rgb if turn is None else rgb.transpose(turn)


def from_16_bit_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips the values, which makes nearly every pixel white."""
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def resized(image: Image.Image, sizes: Iterable[Size], resample: int) -> Image.Image:
    for size in sizes:
        image = image.resize(size, resample)
    return image


def to_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
