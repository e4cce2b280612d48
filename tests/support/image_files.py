"""Image files as people have them. Each function returns a file, and what a viewer shows of it."""

import io
import struct
import zlib
from functools import partial

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tests.support.vision import file_of, picture


def decoded(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def saved(mode, file_format, **options):
    data = file_of(picture(0).convert(mode), file_format, **options)
    return data, decoded(data)


def turned(orientation, file_format, image=None):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = file_of(image or picture(0), file_format, exif=exif)
    return data, ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def photo():
    """It has 12 megapixels and a camera's grain, and was taken upright."""
    grain = np.random.default_rng(0).integers(0, 12, (3000, 4000, 1), np.uint8)
    pixels = np.asarray(picture(0, (4000, 3000))) // 2 + grain
    return turned(6, "JPEG", Image.fromarray(pixels))


def with_hole(mode, file_format, **options):
    """The hole's hidden colour is not white."""
    image = picture(0).convert(mode)
    clean = image.convert("RGB")
    hole = 10, 5, 40, 30
    clean.paste("white", hole)
    if mode == "P":
        image.paste(1, hole)
        clean.paste("white", mask=Image.fromarray(np.asarray(image) == 1))
        return file_of(image, file_format, transparency=1), clean
    alpha = Image.new("L", image.size, 255)
    alpha.paste(0, hole)
    image.putalpha(alpha)
    return file_of(image, file_format, **options), clean


def half_transparent():
    return file_of(Image.new("RGBA", (40, 40), (0, 0, 0, 51))), Image.new(
        "RGB", (40, 40), (204,) * 3
    )


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_of_16_bits(mode):
    image = picture(0).convert(mode)
    colour_type = {"L": 0, "RGB": 2, "LA": 4, "RGBA": 6}[mode]
    rows = (np.asarray(image).astype(np.uint16) * 257).astype(">u2")
    header = struct.pack(">IIBBBBB", *image.size, 16, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = png_chunk(b"IHDR", header) + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks, image.convert("RGB")


def several_frames(file_format):
    data = file_of(picture(0), file_format, save_all=True, append_images=[picture(1)])
    return data, decoded(data)


AS_PEOPLE_HAVE_THEM = {
    **{f"JPEG turned {each}": partial(turned, each, "JPEG") for each in range(2, 9)},
    "PNG turned": partial(turned, 6, "PNG"),
    "WebP turned": partial(turned, 8, "WEBP"),
    "photo": photo,
    **{
        f"{each} with broken EXIF": partial(saved, "RGB", each, exif=b"Exif\0\0junk data")
        for each in ("JPEG", "PNG", "WEBP")
    },
    "progressive JPEG": partial(saved, "RGB", "JPEG", progressive=True),
    "CMYK JPEG": partial(saved, "CMYK", "JPEG"),
    "grey JPEG": partial(saved, "L", "JPEG"),
    "black and white PNG": partial(saved, "1", "PNG"),
    "transparent PNG": partial(with_hole, "RGB", "PNG"),
    "transparent grey PNG": partial(with_hole, "L", "PNG"),
    "transparent palette PNG": partial(with_hole, "P", "PNG"),
    "transparent GIF": partial(with_hole, "P", "GIF"),
    "transparent WebP": partial(with_hole, "RGB", "WEBP", lossless=True, exact=True),
    "half transparent": half_transparent,
    **{f"16-bit {mode}": partial(png_of_16_bits, mode) for mode in ("L", "RGB", "LA", "RGBA")},
    **{
        f"frames of {each}": partial(several_frames, each) for each in ("GIF", "WEBP", "PNG", "MPO")
    },
}
