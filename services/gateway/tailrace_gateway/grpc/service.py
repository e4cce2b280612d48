"""The RPCs of tailrace.v1.Inference. `Exchange` turns their RequestErrors into statuses."""

from collections.abc import AsyncIterator

from google.protobuf.message import Message

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.options import EmbeddingOptions
from tailrace_gateway.frontend.limits.budget import Claim, MemoryBudget
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.callers import Context, caller_of
from tailrace_gateway.grpc.exchange import write
from tailrace_gateway.grpc.requests import admit, open_request, plain
from tailrace_gateway.grpc.responses import Answer, responses
from tailrace_gateway.grpc.session import Session
from tailrace_shared.errors import RequestError
from tailrace_shared.v1 import inference_pb2 as pb


class Inference:
    def __init__(
        self, frontend: Frontend, access: Access, budget: MemoryBudget, client_timeout: float
    ) -> None:
        self._frontend = frontend
        self._access = access
        self._budget = budget
        self._client_timeout = client_timeout

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        claim = self._claim(request, context)
        with await open_request(self._frontend, request, claim, stream=False) as stream:
            return Answer(stream.call).message(await stream.collect())

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        claim = self._claim(request, context)
        stream = await open_request(self._frontend, request, claim, stream=True)
        await self._send(stream, claim, context)

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        caller = caller_of(context, self._access)
        session = Session(self._frontend, self._budget, context, caller, self._client_timeout)
        await session.run(requests)

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> None:
        claim = self._claim(request, context)
        stream = await self._frontend.resume(request.stream_id, claim.caller)
        claim.follow(stream)
        await self._send(stream, claim, context, request.last_event_id)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        await self._frontend.cancel(request.stream_id, caller_of(context, self._access))
        return pb.CancelResponse()

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        listings = self._frontend.catalog.listings()
        return pb.ListModelsResponse(models=[pb.Model(**each._asdict()) for each in listings])

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        if not request.texts:
            raise RequestError("texts must not be empty", "texts")
        claim = self._claim(request, context)
        options = EmbeddingOptions.parse(plain(request))
        with await self._frontend.open(list(request.texts), options, claim.caller) as stream:
            claim.follow(stream)
            vectors = [{"values": each.embedding} for each in await stream.collect()]
        return pb.EmbedResponse(embeddings=vectors, usage=Answer(stream.call).message([]).usage)

    def _claim(self, request: Message, context: Context) -> Claim:
        """It lasts until gRPC has sent the last message, which may be after the method returns."""
        claim = self._budget.claim(caller_of(context, self._access))
        context.add_done_callback(lambda _: claim.release())  # type: ignore[arg-type]
        admit(request, claim, self._frontend.limits)
        return claim

    async def _send(self, stream: Stream, claim: Claim, context: Context, seen: int = 0) -> None:
        with stream:
            if stream.id:
                await context.send_initial_metadata([("x-stream-id", stream.id)])
            async for response in responses(stream, claim, seen):
                try:
                    await write(context, response, self._client_timeout)
                except RequestError:
                    claim.shrink(response.ByteSize())  # gRPC cannot take a message back
                    raise
