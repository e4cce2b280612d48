"""An SSE client that resumes, for tests that break things in the middle of a stream."""

import asyncio
import json
import time
from collections import defaultdict

import httpx

from tests.support.api import path_for, text_of


def client():
    return httpx.AsyncClient(timeout=120, limits=httpx.Limits(max_connections=None))


def outcome_of_whole(response):
    """What `Reader.outcome` gives for a stream, from a response that was not streamed."""
    choices = {
        each["index"]: (text_of(each), each["token_ids"], each["finish_reason"])
        for each in response["choices"]
    }
    return choices, response["usage"]["prompt_tokens"], response["usage"]["completion_tokens"]


async def undisturbed(url, bodies):
    """The outcome of each body, asked for all at once and without streaming."""
    async with client() as http:
        asked = [
            http.post(
                url + path_for(body), json=body | {"return_token_ids": True, "resumable": False}
            )
            for body in bodies
        ]
        responses = await asyncio.gather(*asked)
    for response in responses:
        assert response.status_code == 200, response.text
    return [outcome_of_whole(response.json()) for response in responses]


class Reader:
    def __init__(self, body):
        self.body = body | {
            "stream": True,
            "return_token_ids": True,
            "stream_options": {"include_usage": True},
        }
        self.chunks = []
        self.ids = []
        self.stream_id = None
        self.error = None
        self.last_arrival = None
        self.accepted = False
        self.done = False
        self.longest_stall = 0.0

    async def start(self, http, url, limit=None):
        await self._read(http.stream("POST", url + path_for(self.body), json=self.body), limit)

    async def resume(self, http, url, limit=None):
        headers = {"Last-Event-ID": self.ids[-1]} if self.ids else {}
        address = f"{url}/v1/streams/{self.stream_id}"
        await self._read(http.stream("GET", address, headers=headers), limit)

    async def _read(self, request, limit):
        """Read until the stream ends, the connection breaks, or there are `limit` chunks in all."""
        self.error = None
        event_id = None
        try:
            async with request as response:
                if response.status_code != 200:
                    self.error = json.loads(await response.aread())["error"]
                    return
                self.accepted = True
                self.stream_id = response.headers.get("x-stream-id")
                async for line in response.aiter_lines():
                    if line.startswith("id: "):
                        event_id = line[4:]
                    elif line == "data: [DONE]":
                        self.done = not self.error
                    elif line.startswith("data: "):
                        self._take(json.loads(line[6:]), event_id)
                        if len(self.chunks) == limit:
                            return
        except httpx.TransportError as error:
            self.error = {"code": None, "message": repr(error)}

    def _take(self, chunk, event_id):
        if "error" in chunk:
            self.error = chunk["error"]
            return
        now = time.monotonic()
        self.longest_stall = max(self.longest_stall, now - (self.last_arrival or now))
        self.last_arrival = now
        self.chunks.append(chunk)
        if event_id:
            self.ids.append(event_id)

    @property
    def outcome(self):
        """Each choice's text, tokens and finish reason; then the prompt and output lengths."""
        assert self.done, self.error
        parts = defaultdict(list)
        for chunk in self.chunks:
            for choice in chunk["choices"]:
                parts[choice["index"]].append(choice)
        choices = {}
        for index, own in parts.items():
            [reason] = [each["finish_reason"] for each in own if each["finish_reason"]]
            tokens = [token for each in own for token in each.get("token_ids", ())]
            choices[index] = "".join(map(text_of, own)), tokens, reason
        usage = self.chunks[-1]["usage"]
        return choices, usage["prompt_tokens"], usage["completion_tokens"]


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
