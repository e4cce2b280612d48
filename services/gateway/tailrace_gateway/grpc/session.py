"""Many requests on one bidirectional stream."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from http import HTTPStatus

import structlog
from grpc.aio import ServicerContext

from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import Claim, MemoryBudget
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.exchange import write
from tailrace_gateway.grpc.requests import admit, open_request
from tailrace_gateway.grpc.responses import responses, status_of
from tailrace_shared.errors import RequestError, internal_error
from tailrace_shared.v1.inference_pb2 import End, SessionRequest, SessionResponse

log = structlog.get_logger()


@dataclass(slots=True)
class Slot:
    claim: Claim
    stream: Stream | None = None
    cancelled: bool = False


def ending(tag: str, error: RequestError | None) -> SessionResponse:
    end = End()
    if error:
        code, end.message = status_of(error)
        end.code = code.value[0]
    return SessionResponse(tag=tag, end=end)


class Session:
    def __init__(
        self,
        frontend: Frontend,
        budget: MemoryBudget,
        context: ServicerContext[SessionRequest, SessionResponse],
        caller: Caller,
        client_timeout: float,
    ) -> None:
        self._frontend, self._context, self._caller = frontend, context, caller
        self._budget = budget
        self._client_timeout = client_timeout
        self._slots: dict[str, Slot] = {}
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._stall: RequestError | None = None  # the client reads nothing, which ends it all

    async def run(self, requests: AsyncIterator[SessionRequest]) -> None:
        """Returns once the client has no more to send and every request has ended."""
        try:
            await self._serve(requests)
        except ExceptionGroup:
            if not self._stall:
                raise
        if self._stall:  # a copy, since the first holds the requests' frames
            raise RequestError(self._stall.message, status=self._stall.status)

    async def _serve(self, requests: AsyncIterator[SessionRequest]) -> None:
        async with asyncio.TaskGroup() as tasks:
            async for request in requests:
                if request.WhichOneof("action") == "cancel":
                    if request.cancel:
                        self._cancel(request.tag)
                    continue
                try:
                    self._take(request, tasks)
                except RequestError as refusal:
                    await self._write(ending(request.tag, refusal))

    def _take(self, request: SessionRequest, tasks: asyncio.TaskGroup) -> None:
        if not request.WhichOneof("action"):
            raise RequestError("set one of generate, resume and cancel")
        if request.tag in self._slots:
            raise RequestError("an open request has this tag", status=HTTPStatus.CONFLICT)
        if len(self._slots) >= (most := self._frontend.limits.max_session_streams):
            raise RequestError(
                f"a session holds at most {most} open requests (--max-session-streams)",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            )
        caller = replace(self._caller, seconds_left=self._context.time_remaining())
        claim = self._budget.claim(caller)
        admit(request, claim, self._frontend.limits)
        self._slots[request.tag] = Slot(claim)
        tasks.create_task(self._answer(request)).add_done_callback(lambda _: claim.release())

    def _cancel(self, tag: str) -> None:
        if slot := self._slots.get(tag):
            slot.cancelled = True
            if slot.stream:
                slot.stream.close()

    async def _answer(self, request: SessionRequest) -> None:
        slot, failure = self._slots[request.tag], None
        try:
            slot.stream = stream = await self._open(request, slot.claim)
            if slot.cancelled:
                stream.close()
            async for response in responses(stream, slot.claim, request.resume.last_event_id):
                await self._write(SessionResponse(tag=request.tag, response=response))
        except RequestError as error:
            failure = error
        except Exception:
            if self._context.done():  # a write to a client that has left
                return
            log.exception("a request failed")
            failure = internal_error()
        finally:
            if slot.stream:
                slot.stream.leave()
        del self._slots[request.tag]
        await self._write(ending(request.tag, failure))

    async def _open(self, request: SessionRequest, claim: Claim) -> Stream:
        if not request.HasField("resume"):
            return await open_request(self._frontend, request.generate, claim, stream=True)
        stream = await self._frontend.resume(request.resume.stream_id, self._caller)
        claim.follow(stream)
        return stream

    async def _write(self, response: SessionResponse) -> None:
        async with self._writing:
            if self._stall:
                raise self._stall
            try:
                await write(self._context, response, self._client_timeout)
            except RequestError as error:
                self._stall = error
                raise
