"""The little of an OpenAI client that `chat` and `bench` need."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson

from tailrace_shared.errors import first_line


class ServerError(Exception):
    pass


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
                await check(response)
                return str(orjson.loads(await response.read())["data"][0]["id"])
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
        try:
            async with self._http.post(self.url + path, json=body | {"stream": True}) as response:
                await check(response)
                async for line in response.content:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        if problem := (chunk := orjson.loads(line[5:])).get("error"):
                            raise ServerError(str(problem))
                        yield chunk
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ServerError(first_line(error)) from error


async def check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ServerError(f"{response.status}: {(await response.text(errors='replace'))[:300]}")
