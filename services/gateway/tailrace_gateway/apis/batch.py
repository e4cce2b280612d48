"""OpenAI batch lines and their results, for files and for Kafka pipelines."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from tailrace_gateway.apis.encoding import Json, one_line
from tailrace_gateway.apis.openai.errors import error_body
from tailrace_gateway.apis.openai.requests import BODIES, parse_json
from tailrace_gateway.apis.openai.responses import Answer
from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.checks import check_depth
from tailrace_gateway.frontend.output.delta import Delta, Wholes
from tailrace_gateway.frontend.stream import Stream
from tailrace_shared.errors import RequestError

RESULT_VERSION = 1
MAX_ID_LENGTH = 1024

ChunkSink = Callable[[Json], Awaitable[None]]


def read_line(raw: bytes | None) -> tuple[str, Json]:
    """The line's custom_id, and all of it. Raises RequestError if it cannot be told apart."""
    if not raw or not raw.strip():
        raise RequestError("the job is empty")
    if not isinstance(line := parse_json(raw), dict):
        raise RequestError("the job must be a JSON object")
    custom_id = line.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_LENGTH:
        raise RequestError(
            f"custom_id must be a string of 1 to {MAX_ID_LENGTH} characters", "custom_id"
        )
    return custom_id, line


@dataclass(frozen=True)
class Ticket:
    """Names a job. `digest` is the same each time that it runs, and gives it its id and seed."""

    custom_id: str | None
    digest: bytes
    made_with: Json | None = None  # in a batch file, what else its answer depends on

    @property
    def id(self) -> str:
        return f"batch_req_{self.digest[:16].hex()}"

    def result(self, body: Json, status: int = 200) -> bytes:
        line: Json = {
            "id": self.id,
            "custom_id": self.custom_id,
            "response": {"status_code": status, "request_id": self.digest[:16].hex(), "body": body},
            "error": body.get("error"),
            "format_version": RESULT_VERSION,
        }
        if self.made_with:
            line["made_with"] = self.made_with
        return one_line(line)

    def failure(self, error: RequestError, place: str = "") -> bytes:
        located = RequestError(place + error.message, error.param, error.status)
        return self.result(error_body(located), error.status)


async def run_line(
    frontend: Frontend,
    ticket: Ticket,
    line: Json,
    caller: Caller,
    on_chunk: ChunkSink | None = None,
) -> Json:
    """The whole response, or RequestError. `on_chunk` gets the chunks of a streamed job first."""
    url, data = line.get("url"), line.get("body")
    if line.get("method") not in (None, "POST"):
        raise RequestError("method must be POST", "method")
    if not isinstance(url, str) or url not in BODIES:
        raise RequestError(f"url must be one of: {', '.join(BODIES)}", "url")
    if not isinstance(data, dict):
        raise RequestError("body must be a JSON object", "body")
    if data.get("resumable"):
        raise RequestError("a job cannot be resumable: it is run again by itself", "resumable")
    check_depth(data, frontend.limits)
    own: dict[str, Any] = {
        "seed": int.from_bytes(ticket.digest[-8:]),
        "request_id": ticket.digest[:16].hex(),
    }
    body = BODIES[url].parse(data | {k: v for k, v in own.items() if data.get(k) is None})
    with await frontend.open(body.source(), body, caller) as stream:
        wholes = await (relay(stream, on_chunk) if body.stream and on_chunk else stream.collect())
        return Answer(stream.call).whole(wholes)


async def relay(stream: Stream, on_chunk: ChunkSink) -> list[Delta]:
    answer = Answer(stream.call)
    wholes = Wholes(len(stream.call.requests))
    for chunk in answer.opening():
        await on_chunk(chunk)
    async for deltas in stream:
        wholes.add(deltas)
        for chunk in answer.chunks(deltas):
            await on_chunk(chunk)
    for chunk in answer.closing():
        await on_chunk(chunk)
    return wholes.choices
