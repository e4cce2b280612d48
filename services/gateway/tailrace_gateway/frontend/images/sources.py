"""Gets the bytes of an image's file: from a data URL, an allowed host, or an allowed folder."""

import asyncio
import base64
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from tailrace_gateway.settings import MediaSettings
from tailrace_shared.errors import StartupError
from tailrace_shared.version import VERSION

FETCH_SECONDS = 10
MAX_REDIRECTS = 5
REDIRECTS = 301, 302, 303, 307, 308
# Images are compressed already, and a compressed body could grow beyond any limit.
HEADERS = {"accept-encoding": "identity", "user-agent": f"tailrace/{VERSION}"}


class SourceError(Exception):
    """Its message is logged, so it never quotes a URL's path or query."""


class ImageSources:
    def __init__(self, settings: MediaSettings) -> None:
        self._hosts = settings.hosts()
        self._folder = None
        if settings.allowed_local_media_path:
            self._folder = Path(settings.allowed_local_media_path).expanduser().resolve()
            if not self._folder.is_dir():
                raise StartupError(f"--allowed-local-media-path: {self._folder} is not a folder")

    async def read(self, url: str, max_bytes: int) -> bytes:
        """It may stop early once it has more than `max_bytes`."""
        scheme = url[:16].lstrip().partition(":")[0].lower()
        if scheme == "data":
            return await asyncio.to_thread(read_data_url, url)
        if scheme == "file":
            return await asyncio.to_thread(self._read_file, parse_url(url), max_bytes)
        if scheme not in ("http", "https"):
            raise SourceError("its URL must begin with data:, http:, https: or file:")
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                return await self._fetch(parse_url(url), max_bytes)
        except TimeoutError:
            raise SourceError(f"its server did not send it within {FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise SourceError(f"it cannot be fetched ({type(error).__name__})") from None

    def _read_file(self, url: URL, max_bytes: int) -> bytes:
        if self._folder is None:
            raise SourceError("this server reads no files: set --allowed-local-media-path")
        # One message serves every case, so that it reveals nothing of other folders.
        refusal = SourceError("it is not a readable file under --allowed-local-media-path")
        try:
            path = Path(url.path).resolve()
            is_local = url.host in (None, "localhost")
            if not (is_local and path.is_relative_to(self._folder) and path.is_file()):
                raise refusal
            with path.open("rb") as file:
                return file.read(max_bytes + 1)
        except (OSError, ValueError, RuntimeError):
            raise refusal from None

    async def _fetch(self, url: URL, max_bytes: int) -> bytes:
        self._check_host(url)
        async with aiohttp.ClientSession(headers=HEADERS, auto_decompress=False) as session:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in REDIRECTS:
                        return await read_body(response, max_bytes)
                    url = url.join(parse_url(response.headers.get("location", "")))
                self._check_host(url)
        raise SourceError(f"its server redirects more than {MAX_REDIRECTS} times")

    def _check_host(self, url: URL) -> None:
        if url.scheme not in ("http", "https") or url.raw_host not in self._hosts:
            raise SourceError(
                f"the host {str(url.raw_host)[:100]!r} is not in --allowed-media-domains: send a "
                "data URL instead"
            )


def parse_url(text: str) -> URL:
    try:
        return URL(text.strip())
    except ValueError:
        raise SourceError("its URL is not valid") from None


def read_data_url(url: str) -> bytes:
    """The file itself shows its format, so the URL's media type does not matter."""
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        is_base64 = header.strip().lower().endswith(";base64")
        return base64.urlsafe_b64decode(data + b"==") if is_base64 else data
    except ValueError:
        raise SourceError("its data URL is not valid base64") from None


async def read_body(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    if response.status != HTTPStatus.OK:
        raise SourceError(f"its server answered with the status {response.status}")
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > max_bytes:
            break
    return bytes(data)
