"""The RPCs of tailrace.v1.Inference."""

import contextlib
from collections.abc import AsyncIterator

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.options import EmbeddingOptions
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.callers import Context, caller_of
from tailrace_gateway.grpc.requests import parse_request, plain
from tailrace_gateway.grpc.responses import Answer, responses, status_of
from tailrace_gateway.grpc.session import Session
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import inference_pb2 as pb


@contextlib.asynccontextmanager
async def statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(*status_of(error))


class Inference:
    def __init__(self, frontend: Frontend, access: Access) -> None:
        self._frontend, self._access = frontend, access

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with statuses(context):
            with await self._start(request, context, stream=False) as stream:
                return Answer(stream.call).message(await stream.collect())

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with statuses(context):
            await send(await self._start(request, context, stream=True), context)

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        await Session(self._frontend, context, caller_of(context, self._access)).run(requests)

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> None:
        async with statuses(context):
            await send(
                await self._frontend.resume(request.stream_id, caller_of(context, self._access)),
                context,
                request.last_event_id,
            )

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        async with statuses(context):
            await self._frontend.cancel(request.stream_id, caller_of(context, self._access))
        return pb.CancelResponse()

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        listings = self._frontend.catalog.listings()
        return pb.ListModelsResponse(models=[pb.Model(**each._asdict()) for each in listings])

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with statuses(context):
            if not request.texts:
                raise RequestError("texts must not be empty", "texts")
            options, caller = (
                EmbeddingOptions.parse(plain(request)),
                caller_of(context, self._access),
            )
            with await self._frontend.open(list(request.texts), options, caller) as stream:
                vectors = [{"values": each.embedding} for each in await stream.collect()]
        return pb.EmbedResponse(embeddings=vectors, usage=Answer(stream.call).message([]).usage)

    async def _start(
        self, request: pb.GenerateRequest, context: Context, *, stream: bool
    ) -> Stream:
        source, options = parse_request(request, self._frontend.limits, stream=stream)
        return await self._frontend.open(source, options, caller_of(context, self._access))


async def send(stream: Stream, context: Context, seen: int = 0) -> None:
    with stream:
        if stream.id:
            await context.send_initial_metadata([("x-stream-id", stream.id)])
        async for response in responses(stream, seen):
            await context.write(response)
