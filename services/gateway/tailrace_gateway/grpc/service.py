"""The RPCs of tailrace.v1.Inference. `RequestReader` turns their RequestErrors into statuses."""

from collections.abc import AsyncIterator

from google.protobuf.message import Message

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.limits.budget import Claim, MemoryBudget
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.scores import label_of, ranked, scores_of
from tailrace_gateway.frontend.request import FrontendRequest
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.grpc.callers import Context, caller_of
from tailrace_gateway.grpc.requests import parse_rerank, parse_score, parse_texts
from tailrace_gateway.grpc.responses import GenerateWriter, pooling_usage, stream_responses
from tailrace_gateway.grpc.session import Session
from tailrace_gateway.grpc.streams import claim_memory_to_parse, open_stream, resume_stream
from tailrace_gateway.grpc.timeouts import write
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
        with await open_stream(self._frontend, request, claim, stream=False) as stream:
            return GenerateWriter(stream.call).whole(await stream.collect())

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        claim = self._claim(request, context)
        stream = await open_stream(self._frontend, request, claim, stream=True)
        await self._send(stream, claim, context)

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        caller = caller_of(context, self._access)
        session = Session(self._frontend, self._budget, context, caller, self._client_timeout)
        await session.run(requests)

    async def Resume(self, request: pb.ResumeRequest, context: Context) -> None:
        claim = self._claim(request, context)
        stream = await resume_stream(self._frontend, request, claim)
        await self._send(stream, claim, context, last_event_id=request.last_event_id)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        await self._frontend.cancel(request.stream_id, caller_of(context, self._access))
        return pb.CancelResponse()

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        listings = self._frontend.catalog.listings()
        return pb.ListModelsResponse(models=[pb.Model(**each._asdict()) for each in listings])

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        claim = self._claim(request, context)
        call, choices = await self._pool(parse_texts(request, "embed"), claim)
        response = pb.EmbedResponse(usage=pooling_usage(call))
        for choice in choices:
            response.embeddings.add(values=choice.embedding)
        return response

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        claim = self._claim(request, context)
        call, choices = await self._pool(parse_texts(request, "classify"), claim)
        response = pb.ClassifyResponse(usage=pooling_usage(call))
        for choice in choices:
            response.classifications.add(label=label_of(call, choice), probs=choice.embedding)
        return response

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        claim = self._claim(request, context)
        call, choices = await self._pool(parse_score(request), claim)
        return pb.ScoreResponse(scores=scores_of(call, choices), usage=pooling_usage(call))

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        claim = self._claim(request, context)
        call, choices = await self._pool(parse_rerank(request), claim)
        scores = scores_of(call, choices)
        response = pb.RerankResponse(usage=pooling_usage(call))
        for index in ranked(scores, request.top_n):
            response.results.add(index=index, relevance_score=scores[index])
        return response

    async def _pool(self, request: FrontendRequest, claim: Claim) -> tuple[Call, list[Delta]]:
        with await self._frontend.open(request, claim.caller) as stream:
            claim.follow(stream)
            return stream.call, await stream.collect()

    def _claim(self, request: Message, context: Context) -> Claim:
        """The claim lasts until gRPC has sent the last message, even after the method returns."""
        claim = self._budget.claim(caller_of(context, self._access))
        context.add_done_callback(lambda _: claim.release())  # type: ignore[arg-type]
        claim_memory_to_parse(request, claim, self._frontend.limits)
        return claim

    async def _send(
        self, stream: Stream, claim: Claim, context: Context, *, last_event_id: int = 0
    ) -> None:
        with stream:
            if stream.id:
                await context.send_initial_metadata([("x-stream-id", stream.id)])
            async for response in stream_responses(stream, claim, last_event_id=last_event_id):
                try:
                    await write(context, response, self._client_timeout)
                except RequestError:
                    # gRPC keeps this one message until the client reads it or goes away.
                    claim.shrink(response.ByteSize())
                    raise
