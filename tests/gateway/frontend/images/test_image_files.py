"""Image files as people have them, and those that must be refused."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from tailrace_gateway.settings import MediaSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.images.pixels import open_image, resized, to_rgb
from tests.support.frontends import make_call
from tests.support.image_cores import image_frontend
from tests.support.image_files import AS_PEOPLE_HAVE_THEM, png_chunk
from tests.support.vision import data_url, file_of, picture, question


@pytest.fixture(scope="module")
def frontend(qwen):
    return image_frontend(qwen)


async def seen_by_the_engine(frontend, data):
    [request] = (await make_call(frontend, messages=question(data))).requests
    [image] = request.images
    sizes = [(size.width, size.height) for size in image.resizes]
    pixels = resized(to_rgb(open_image(image.data)), sizes, Image.Resampling.BICUBIC)
    return list(request.prompt), pixels.size, pixels.tobytes()


@pytest.mark.parametrize("name", AS_PEOPLE_HAVE_THEM)
async def test_a_file_gives_what_its_clean_copy_gives(frontend, name):
    data, clean = AS_PEOPLE_HAVE_THEM[name]()
    assert clean.mode == "RGB"
    got = await seen_by_the_engine(frontend, data)
    assert got == await seen_by_the_engine(frontend, file_of(clean, compress_level=1))


async def test_a_request_carries_the_smaller_of_the_file_and_the_resized_pixels(frontend):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (600, 800, 3), np.uint8))
    for data, is_sent in (file_of(noise), False), (file_of(picture(0, (40, 40)), "JPEG"), True):
        [request] = (await make_call(frontend, messages=question(data))).requests
        assert (request.images[0].data == data) == is_sent
        assert request.ByteSize() < 12_000
        assert request.version == 3


@pytest.mark.parametrize(
    "respell",
    [
        lambda url: url.rstrip("="),
        lambda url: url.replace("image/png", "image/jpeg;name=a.jpg"),
        lambda url: url.replace("image/png", "").replace("data", "DATA"),
        lambda url: "\n".join([url[:40], url[40:116], url[116:], ""]),
        lambda url: url[:22] + url[22:].replace("+", "-").replace("/", "_"),
        lambda url: url[:22] + url[22:].replace("+", "%2B").replace("=", "%3D"),
    ],
)
async def test_data_urls_as_clients_spell_them(frontend, respell):
    url = data_url(file_of(picture(0)) + b"x")
    assert await seen_by_the_engine(frontend, respell(url)) == await seen_by_the_engine(
        frontend, url
    )


def png_header(width, height):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(b"\0" * 99))


async def refusal(frontend, *images):
    with pytest.raises(RequestError) as caught:
        await make_call(frontend, messages=question(*images))
    assert caught.value.param == "messages"
    assert caught.value.message.startswith(f"messages.0.content.{len(images) - 1}: ")
    return caught.value.status, caught.value.message


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG, JPEG, WebP or GIF"),
        (file_of(picture(0), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (file_of(picture(0))[:900], "is broken"),
        (file_of(picture(0), "JPEG")[:900], "is broken"),
        (file_of(picture(0), "GIF")[:900], "is broken"),
        (file_of(picture(0), "WEBP")[:200], "is broken"),
        ("data:image/png;base64,A", "not valid base64"),
        ("data:image/png;base64,\ud800", "not valid base64"),
        ("cat.png", "must begin with data:"),
        (file_of(picture(0, (1000, 2))), "cannot take an image of 1000 by 2"),
    ],
    ids=lambda each: ascii(each)[:24],
)
async def test_a_broken_image_is_named(frontend, image, message):
    status, said = await refusal(frontend, picture(1), image)
    assert status == 400
    assert message in said


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_a_damaged_file_gives_an_image_or_a_400(frontend):
    rng = np.random.default_rng(0)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    statuses = set()
    for file_format in ("PNG", "JPEG", "WEBP", "GIF") * 40:
        data = bytearray(file_of(picture(0), file_format, exif=exif))
        data[rng.integers(min(len(data), 200))] = rng.integers(256)
        try:
            await make_call(frontend, messages=question(bytes(data)))
            statuses.add(200)
        except RequestError as error:
            statuses.add(error.status)
    assert {200, 400} <= statuses <= {200, 400, 413}


async def test_limits_apply_before_any_pixel_is_decoded(qwen, frontend, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for size in (9000, 8000), (60_000, 60_000):
        status, message = await refusal(frontend, png_header(*size))
        assert status == 413
        assert "--max-image-pixels" in message

    small = image_frontend(qwen, MediaSettings(max_image_bytes=1024))
    status, message = await refusal(small, picture(0))
    assert status == 413
    assert "--max-image-bytes" in message

    limited = image_frontend(qwen, limit_mm_per_prompt='{"image": {"count": 2}, "video": 0}')
    status, message = await refusal(limited, *[picture(0)] * 3)
    assert status == 400
    assert "at most 2 images (--limit-mm-per-prompt)" in message

    status, message = await refusal(image_frontend(qwen, context=30), picture(0))
    assert status == 400
    assert "takes 40 tokens" in message


async def test_the_limits_on_bytes_and_tokens_are_for_all_images_together(qwen):
    data = file_of(picture(0))
    small = image_frontend(qwen, MediaSettings(max_image_bytes=2 * len(data)))
    assert (await refusal(small, data, data, data))[0] == 413
    assert (
        "room for 20 more"
        in (await refusal(image_frontend(qwen, context=100), data, data, data))[1]
    )
