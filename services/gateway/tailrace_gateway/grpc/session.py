"""The Session RPC: many requests on one bidirectional stream, each under a tag of the client's."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from http import HTTPStatus

import structlog
from grpc.aio import ServicerContext

from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import Claim, MemoryBudget
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.callers import log_refusal
from tailrace_gateway.grpc.responses import status_of, stream_responses
from tailrace_gateway.grpc.streams import claim_memory_to_parse, open_stream, resume_stream
from tailrace_gateway.grpc.timeouts import write
from tailrace_shared.errors import RequestError, internal_error
from tailrace_shared.v1.inference_pb2 import End, SessionRequest, SessionResponse

log = structlog.get_logger()


@dataclass(slots=True)
class OpenRequest:
    claim: Claim
    stream: Stream | None = None  # None until the Frontend has accepted it
    is_cancelled: bool = False


def end_message(tag: str, error: RequestError | None) -> SessionResponse:
    if not error:
        return SessionResponse(tag=tag, end=End())
    code, details = status_of(error)
    return SessionResponse(tag=tag, end=End(code=code.value[0], message=details))


class Session:
    """A bad request ends alone. Only a client that stops reading ends the whole session."""

    def __init__(
        self,
        frontend: Frontend,
        budget: MemoryBudget,
        context: ServicerContext[SessionRequest, SessionResponse],
        caller: Caller,
        client_timeout: float,
    ) -> None:
        self._frontend = frontend
        self._budget = budget
        self._context = context
        self._caller = caller
        self._client_timeout = client_timeout
        self._open_requests: dict[str, OpenRequest] = {}  # by tag
        self._write_lock = asyncio.Lock()  # gRPC allows one write at a time.
        self._write_error: RequestError | None = None

    async def run(self, requests: AsyncIterator[SessionRequest]) -> None:
        """Return once the client has no more to send and every request has ended."""
        try:
            await self._serve(requests)
        except ExceptionGroup:
            if not self._write_error:
                raise
        if self._write_error:
            # Raise a copy, since the original's traceback keeps every request in memory.
            raise RequestError(self._write_error.message, status=self._write_error.status)

    async def _serve(self, requests: AsyncIterator[SessionRequest]) -> None:
        async with asyncio.TaskGroup() as tasks:
            async for request in requests:
                if request.WhichOneof("action") == "cancel":
                    if request.cancel:
                        self._cancel(request.tag)
                    continue
                try:
                    self._start(request, tasks)
                except RequestError as refusal:
                    self._log(refusal)
                    await self._write(end_message(request.tag, refusal))

    def _start(self, request: SessionRequest, tasks: asyncio.TaskGroup) -> None:
        limits = self._frontend.limits
        if not request.WhichOneof("action"):
            raise RequestError("set one of generate, resume and cancel")
        if request.tag in self._open_requests:
            raise RequestError("an open request has this tag", status=HTTPStatus.CONFLICT)
        if len(self._open_requests) >= limits.max_session_streams:
            raise RequestError(
                f"a session holds at most {limits.max_session_streams} open requests "
                "(--max-session-streams)",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            )
        caller = replace(self._caller, seconds_left=self._context.time_remaining())
        claim = self._budget.claim(caller)
        claim_memory_to_parse(request, claim, limits)
        self._open_requests[request.tag] = OpenRequest(claim)
        task = tasks.create_task(self._answer(request))
        task.add_done_callback(lambda _: claim.release())

    def _log(self, error: RequestError) -> None:
        if self._frontend.settings.log_requests:
            log_refusal(error, self._caller.route)

    def _cancel(self, tag: str) -> None:
        opened = self._open_requests.get(tag)
        if not opened:
            return
        opened.is_cancelled = True
        if opened.stream:
            opened.stream.close()

    async def _answer(self, request: SessionRequest) -> None:
        opened = self._open_requests[request.tag]
        failure = None
        try:
            opened.stream = await self._open(request, opened.claim)
            if opened.is_cancelled:
                opened.stream.close()
            responses = stream_responses(
                opened.stream, opened.claim, last_event_id=request.resume.last_event_id
            )
            async for response in responses:
                await self._write(SessionResponse(tag=request.tag, response=response))
        except RequestError as error:
            self._log(error)
            failure = error
        except Exception:
            if self._context.done():  # A write failed because the client has left.
                return
            log.exception("a request failed")
            failure = internal_error()
        finally:
            if opened.stream:
                opened.stream.leave()
        del self._open_requests[request.tag]
        await self._write(end_message(request.tag, failure))

    async def _open(self, request: SessionRequest, claim: Claim) -> Stream:
        if request.HasField("resume"):
            return await resume_stream(self._frontend, request.resume, claim)
        return await open_stream(self._frontend, request.generate, claim, stream=True)

    async def _write(self, response: SessionResponse) -> None:
        async with self._write_lock:
            if self._write_error:
                raise self._write_error
            try:
                await write(self._context, response, self._client_timeout)
            except RequestError as error:
                self._write_error = error
                raise
