"""The RPCs of tailrace.v1.Inference."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from grpc.aio import ServicerContext

from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.messages import Answer, parse_request, responses, status_of
from tailrace_gateway.grpc.session import Session
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import inference_pb2 as pb

Context = ServicerContext[Any, Any]


@contextlib.asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(*status_of(error))


class Inference:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with statuses(context):
            stream = await self._start(request, context, stream=False)
            try:
                return Answer(stream.call).message(await stream.collect())
            finally:
                stream.leave()

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with statuses(context):
            await send(await self._start(request, context, stream=True), context)

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        await Session(self._frontend, context).run(requests)

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> None:
        async with statuses(context):
            await send(
                await self._frontend.resume(request.stream_id), context, request.last_event_id
            )

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        async with statuses(context):
            await self._frontend.cancel(request.stream_id)
        return pb.CancelResponse()

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(
            models=[
                pb.Model(name=name, max_model_len=self._frontend.max_model_len(model))
                for model in self._frontend.models
                for name in model.names
            ]
        )

    async def _start(
        self, request: pb.GenerateRequest, context: Context, *, stream: bool
    ) -> Stream:
        source, options = parse_request(request, stream=stream)
        call = await self._frontend.prepare(source, options, seconds_left=context.time_remaining())
        return await self._frontend.start(call)


async def send(stream: Stream, context: Context, seen: int = 0) -> None:
    try:
        if stream.id:
            await context.send_initial_metadata([("x-stream-id", stream.id)])
        async for response in responses(stream, seen):
            await context.write(response)
    finally:
        stream.leave()
