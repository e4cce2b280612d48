"""Many requests on one bidirectional stream."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from http import HTTPStatus

import structlog
from grpc.aio import ServicerContext

from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.requests import parse_request
from tailrace_gateway.grpc.responses import responses, status_of
from tailrace_shared.errors import RequestError, internal_error
from tailrace_shared.v1.inference_pb2 import End, SessionRequest, SessionResponse

log = structlog.get_logger()


@dataclass(slots=True)
class Slot:
    stream: Stream | None = None
    cancelled: bool = False


class Session:
    def __init__(
        self,
        frontend: Frontend,
        context: ServicerContext[SessionRequest, SessionResponse],
        caller: Caller,
    ) -> None:
        self._frontend, self._context, self._caller = frontend, context, caller
        self._slots: dict[str, Slot] = {}
        self._writing = asyncio.Lock()  # gRPC allows one write at a time

    async def run(self, requests: AsyncIterator[SessionRequest]) -> None:
        """Returns once the client has no more to send and every request has ended."""
        async with asyncio.TaskGroup() as tasks:
            async for request in requests:
                if request.WhichOneof("action") == "cancel":
                    if request.cancel:
                        self._cancel(request.tag)
                elif refusal := self._refusal(request):
                    await self._end(request.tag, refusal)
                else:
                    self._slots[request.tag] = Slot()
                    tasks.create_task(self._answer(request))

    def _refusal(self, request: SessionRequest) -> RequestError | None:
        if not request.WhichOneof("action"):
            return RequestError("set one of generate, resume and cancel")
        if request.tag in self._slots:
            return RequestError("an open request has this tag", status=HTTPStatus.CONFLICT)
        if len(self._slots) >= (most := self._frontend.limits.max_session_streams):
            return RequestError(
                f"a session holds at most {most} open requests (--max-session-streams)",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            )
        return None

    def _cancel(self, tag: str) -> None:
        if slot := self._slots.get(tag):
            slot.cancelled = True
            if slot.stream:
                slot.stream.close()

    async def _answer(self, request: SessionRequest) -> None:
        slot, failure = self._slots[request.tag], None
        try:
            slot.stream = stream = await self._open(request)
            if slot.cancelled:
                stream.close()
            async for response in responses(stream, request.resume.last_event_id):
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
        await self._end(request.tag, failure)

    async def _open(self, request: SessionRequest) -> Stream:
        if request.HasField("resume"):
            return await self._frontend.resume(request.resume.stream_id, self._caller)
        source, options = parse_request(request.generate, self._frontend.limits, stream=True)
        caller = replace(self._caller, seconds_left=self._context.time_remaining())
        return await self._frontend.open(source, options, caller)

    async def _end(self, tag: str, error: RequestError | None) -> None:
        end = End()
        if error:
            code, end.message = status_of(error)
            end.code = code.value[0]
        await self._write(SessionResponse(tag=tag, end=end))

    async def _write(self, response: SessionResponse) -> None:
        async with self._writing:
            await self._context.write(response)
