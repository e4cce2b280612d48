"""Runs one line of OpenAI's batch format, for a batch file or a Kafka job.

A line's url may be any route of any JSON API.
"""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from tailrace_gateway.apis.base import ResponseWriter
from tailrace_gateway.apis.encoding import Json, one_line, parse_json
from tailrace_gateway.apis.openai.api import OPENAI
from tailrace_gateway.apis.registry import APIS, Registry, Route
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.checks import check_json_shape
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.frontend.stream import Stream
from tailrace_shared.errors import RequestError

RESULT_VERSION = 1
MAX_CUSTOM_ID_LENGTH = 1024

ChunkSink = Callable[[Json], Awaitable[None]]


def read_line(raw: bytes | None) -> tuple[str, Json]:
    """Return the line's custom_id and the parsed line. Raise RequestError if it has no valid id."""
    if not raw or not raw.strip():
        raise RequestError("the job is empty")
    line = parse_json(raw)
    if not isinstance(line, dict):
        raise RequestError("the job must be a JSON object")
    custom_id = line.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID_LENGTH:
        raise RequestError(
            f"custom_id must be a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters", "custom_id"
        )
    return custom_id, line


@dataclass(frozen=True, kw_only=True)
class LineIdentity:
    """What identifies a line in its results.

    Its ids and its default seed come from `digest`, which is the same each time that the line
    runs. So a line that is run again gives the same result.
    """

    digest: bytes
    custom_id: str | None = None  # None if the line could not be read
    made_with: Json | None = None  # in a batch file, hashes of what else the answer depends on

    @property
    def request_id(self) -> str:
        return self.digest[:16].hex()

    @property
    def result_id(self) -> str:
        return f"batch_req_{self.request_id}"

    @property
    def seed(self) -> int:
        return int.from_bytes(self.digest[-8:])

    def encode_result(self, body: Json, status: int = 200) -> bytes:
        result: Json = {
            "id": self.result_id,
            "custom_id": self.custom_id,
            "response": {"status_code": status, "request_id": self.request_id, "body": body},
            "error": body.get("error"),
            "format_version": RESULT_VERSION,
        }
        if self.made_with:
            result["made_with"] = self.made_with
        return one_line(result)

    def encode_error(
        self, error: RequestError, line: Json | None = None, *, prefix: str = ""
    ) -> bytes:
        """The error has the shape of the line's API, if the line could be read."""
        api = OPENAI
        with contextlib.suppress(RequestError):
            api = find_route(line and line.get("url"), APIS).api
        prefixed = RequestError(prefix + error.message, error.param, error.status)
        return self.encode_result(api.error_body(prefixed), error.status)


async def run_line(
    frontend: Frontend,
    identity: LineIdentity,
    line: Json,
    caller: Caller,
    *,
    on_chunk: ChunkSink | None = None,
    apis: Registry = APIS,
) -> Json:
    """Return the line's whole response, or raise RequestError.

    If the line asks for a stream, `on_chunk` gets each of its chunks first.
    """
    body = line.get("body")
    if str(line.get("method") or "POST").upper() != "POST":
        raise RequestError("method must be POST", "method")
    route = find_route(line.get("url"), apis)
    if not isinstance(body, dict):
        raise RequestError("body must be a JSON object", "body")
    if body.get("resumable"):  # Say this before the parser asks for `stream` too.
        raise resumable_job_error()
    check_json_shape(body, frontend.limits)
    request = await route.body.parse(body).resolve(frontend, caller)
    request = replace(request, is_stored=False)  # Its id would differ each time that the line runs.
    if request.options.resumable:
        raise resumable_job_error()
    if request.options.seed is None:
        request.options.seed = identity.seed
    if request.options.request_id is None:
        request.options.request_id = identity.request_id
    with await frontend.open(request, caller) as stream:
        if request.options.stream and on_chunk:
            choices = await send_chunks(stream, route.api.make_writer(stream.call), on_chunk)
        else:
            choices = await stream.collect()
        return route.api.make_writer(stream.call).whole(choices)


def find_route(url: object, apis: Registry) -> Route:
    """Other vendors leave out /v1 or the first slash, and some add a query."""
    if isinstance(url, str):
        path = url.partition("?")[0].strip("/")
        for spelling in f"/{path}", f"/v1/{path}":
            if spelling in apis.routes:
                return apis.routes[spelling]
    raise RequestError(f"url must be one of: {', '.join(apis.routes)}", "url")


def resumable_job_error() -> RequestError:
    return RequestError("a job cannot be resumable: it is run again by itself", "resumable")


async def send_chunks(
    stream: Stream, writer: ResponseWriter[Json], on_chunk: ChunkSink
) -> list[Delta]:
    """Pass on the stream's chunks as they come, and return its whole choices."""

    async def send(chunks: list[Json]) -> None:
        for chunk in chunks:
            await on_chunk(chunk)

    await send(writer.opening())
    choices = await stream.collect(lambda deltas: send(writer.chunks(deltas)))
    await send(writer.closing())
    return choices
