"""A minimal client of the OpenAI API, for `tailrace chat` and `tailrace bench`."""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import aiohttp
import orjson

from tailrace_shared.errors import first_line


class ServerError(Exception):
    """The server could not be reached, or did not give a valid answer."""


class KeyRefusedError(ServerError):
    """The server is there, but wants another key."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._http = aiohttp.ClientSession(
            # Some servers close a connection after a stream without saying so.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=900),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def aclose(self) -> None:
        await self._http.close()

    async def first_model(self) -> str:
        try:
            async with self._http.get(f"{self.url}/v1/models") as response:
                await check_status(response)
                listing = orjson.loads(await response.read())
                return str(listing["data"][0]["id"])
        except KeyRefusedError:
            raise
        except (
            ServerError,
            aiohttp.ClientError,
            OSError,
            ValueError,
            LookupError,
            TypeError,
        ) as error:
            raise ServerError(
                f"no OpenAI API answers at {self.url}: {first_line(error)}"
            ) from error

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
        """Send the request with streaming on, and yield each chunk of the answer."""
        try:
            async with self._http.post(self.url + path, json=body | {"stream": True}) as response:
                await check_status(response)
                async for line in response.content:
                    if not line.startswith(b"data:"):
                        continue
                    data = line.removeprefix(b"data:").strip()
                    if data == b"[DONE]":
                        continue
                    chunk = orjson.loads(data)
                    if chunk.get("error"):
                        raise ServerError(message_of(data))
                    yield chunk
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ServerError(first_line(error)) from error


async def check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == HTTPStatus.UNAUTHORIZED:
        if "Authorization" in response.request_info.headers:
            raise KeyRefusedError("the server does not accept this key: check --api-key")
        raise KeyRefusedError("the server needs a key: pass --api-key, or set TAILRACE_API_KEY")
    if response.status != HTTPStatus.OK:
        raise ServerError(f"{response.status}: {message_of(await response.read())}")


def message_of(body: bytes) -> str:
    """The message of an error in OpenAI's shape, or else the start of the body."""
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:300].decode(errors="replace")
