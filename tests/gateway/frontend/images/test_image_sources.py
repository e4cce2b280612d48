"""Which URLs the server reads. Every server and folder here is the test's own."""

import asyncio
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tailrace_gateway.frontend.images import sources
from tailrace_gateway.settings import MediaSettings
from tailrace_shared.errors import RequestError, StartupError
from tests.support.frontends import make_call
from tests.support.image_cores import image_frontend
from tests.support.vision import file_of, picture, question

FILE = file_of(picture(0, (16, 16)))


@pytest.fixture
async def host():
    """Only its address is allowed. Its other name, localhost, stands for any other host."""
    asked = []

    async def handle(request):
        asked.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=FILE)
            case "/redirect":
                raise web.HTTPFound(request.query.get("to", "/redirect"))
            case "/endless" | "/slow":
                response = web.StreamResponse()
                await response.prepare(request)
                for _ in range(100):
                    await response.write(b"x" * (4096 if request.path == "/endless" else 1))
                    await asyncio.sleep(0.02)
                return response
        raise web.HTTPNotFound

    app = web.Application()
    app.router.add_get("/{path}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        server.asked = asked
        server.allowed = f"http://127.0.0.1:{server.port}"
        server.other = f"http://localhost:{server.port}"
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    for name in "pictures/a b.png", "pictures-private/a.png":
        (root / name).parent.mkdir()
        (root / name).write_bytes(FILE)
    (root / "pictures/link.png").symlink_to(root / "pictures-private/a.png")
    os.mkfifo(root / "pictures/pipe")
    return root / "pictures"


@pytest.fixture(scope="module")
def frontend(qwen, folder):
    return image_frontend(qwen, MediaSettings(("127.0.0.1",), str(folder), max_image_bytes=8192))


async def read(frontend, url):
    call = await make_call(frontend, messages=question(url))
    return call.requests[0].images[0].data


async def test_by_default_nothing_is_fetched_or_read(qwen, host, folder):
    frontend = image_frontend(qwen)
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        await read(frontend, f"{host.allowed}/image")
    with pytest.raises(RequestError, match="--allowed-local-media-path"):
        await read(frontend, (folder / "a b.png").as_uri())
    assert not host.asked


async def test_an_allowed_host_is_fetched_through_its_redirects(frontend, host):
    assert await read(frontend, f"{host.allowed}/image") == FILE
    assert await read(frontend, f"{host.allowed}/redirect?to=/image") == FILE


async def test_another_host_is_never_asked(frontend, host, folder):
    disguised = f"http://127.0.0.1@localhost:{host.port}"
    targets = f"{host.other}/image", f"{disguised}/image", (folder / "a b.png").as_uri()
    for url in *targets[:2], *(f"{host.allowed}/redirect?to={each}" for each in targets):
        with pytest.raises(RequestError, match=r"content\.0: .* not in --allowed-media-domains"):
            await read(frontend, url)
    assert host.asked == ["/redirect"] * 3


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("missing?key=secret", 400, "status 404"),
        ("redirect", 400, "more than 5 times"),
        ("endless", 413, "--max-image-bytes"),
        ("slow", 400, "did not send it within"),
    ],
)
async def test_a_bad_server_gives_a_clear_error(frontend, host, monkeypatch, path, status, message):
    if path == "slow":
        monkeypatch.setattr(sources, "FETCH_SECONDS", 0.2)
    with pytest.raises(RequestError, match=message) as caught:
        await read(frontend, f"{host.allowed}/{path}")
    assert caught.value.status == status
    assert "secret" not in caught.value.cause


async def test_a_server_that_is_down_gives_a_clear_error(frontend, host):
    url = f"{host.allowed}/image"
    await host.close()
    with pytest.raises(RequestError, match="cannot be fetched"):
        await read(frontend, url)


async def test_only_plain_files_under_the_folder_are_read(frontend, folder):
    assert await read(frontend, (folder / "a b.png").as_uri()) == FILE
    outside = "../pictures-private/a.png", "%2E%2E/pictures-private/a.png", "../missing.png"
    for name in *outside, "link.png", "pipe", "missing.png", "", "a%00.png":
        with pytest.raises(RequestError, match="not a readable file under"):
            await read(frontend, f"{folder.as_uri()}/{name}")


def test_bad_flags_are_refused(qwen, tmp_path):
    for domain in "https://a.example", "*", "a.example:80", "":
        with pytest.raises(StartupError, match="is not a host"):
            MediaSettings((domain,))
    assert MediaSettings(("A.Example", "[::1]")).hosts() == {"a.example", "::1"}
    with pytest.raises(StartupError, match="is not a folder"):
        image_frontend(qwen, MediaSettings(allowed_local_media_path=str(tmp_path / "missing")))
