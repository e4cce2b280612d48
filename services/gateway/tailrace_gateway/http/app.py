"""The gateway's HTTP routes."""

import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from tailrace_gateway.access import Access
from tailrace_gateway.apis.openai.requests import BODIES, DetokenizeBody, TokenizeBody, parse_json
from tailrace_gateway.frontend.call import Caller
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.long_texts import detokenize
from tailrace_gateway.frontend.input.options import Body
from tailrace_gateway.frontend.input.prompts import tokenize
from tailrace_gateway.frontend.limits.budget import Claim, MemoryBudget
from tailrace_gateway.frontend.limits.checks import check_depth, check_size
from tailrace_gateway.frontend.limits.sizes import parsed_json_size, parsed_size
from tailrace_gateway.frontend.stream import cancelled
from tailrace_gateway.http.responses import GenerationResponse, json_response
from tailrace_shared.errors import RequestError
from tailrace_shared.validation import check_token_ids


class Routes:
    def __init__(self, frontend: Frontend, access: Access, budget: MemoryBudget) -> None:
        self._frontend, self._catalog, self._access = frontend, frontend.catalog, access
        self._budget = budget
        self._started = int(time.time())
        self.router = router = APIRouter()
        for path, body in BODIES.items():
            self._post(path, body, self.generate)
        self._post("/tokenize", TokenizeBody, self.tokenize)
        self._post("/detokenize", DetokenizeBody, self.detokenize)
        router.get("/v1/streams/{stream_id}")(self.resume)
        router.delete("/v1/streams/{stream_id}", status_code=HTTPStatus.NO_CONTENT)(self.cancel)
        router.get("/v1/models")(self.models)

    async def generate(self, request: Request) -> Response:
        claim = self._claim(request)
        data = await self._read(request, claim)
        if isinstance(data, dict) and (request_id := request.headers.get("x-request-id")):
            data["request_id"] = request_id
        body = BODIES[request.scope["route"].path].parse(data)
        stream = await self._frontend.open(body.source(), body, claim.caller)
        return GenerationResponse(stream, claim, sse=body.stream)

    async def resume(self, stream_id: str, request: Request) -> Response:
        seen = request.headers.get("last-event-id") or "0"
        if not (seen.isascii() and seen.isdigit() and len(seen) < 20):
            raise RequestError("Last-Event-ID must be the id of one of the stream's events")
        claim = self._claim(request)
        stream = await self._frontend.resume(stream_id, claim.caller)
        return GenerationResponse(stream, claim, sse=True, last_event_id=int(seen))

    async def cancel(self, stream_id: str, request: Request) -> Response:
        await self._frontend.cancel(stream_id, self._caller(request))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    async def tokenize(self, request: Request) -> Response:
        claim = self._claim(request)
        data = await self._read(request, claim)
        body = TokenizeBody.parse(data)
        model = self._catalog.find(body.model)[0]
        source = Chat.parse(data) if body.prompt is None else body.prompt
        limits = self._frontend.limits
        tokens = await tokenize(model.tokenizer, source, body.add_special_tokens, limits)
        texts = list(map(model.tokenizer.token_text, tokens)) if body.return_token_strs else None
        limit = self._catalog.card(model).max_model_len
        response = json_response(
            {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": texts}
        )
        claim.resize(len(response.body))
        return response

    async def detokenize(self, request: Request) -> Response:
        claim = self._claim(request)
        body = DetokenizeBody.parse(await self._read(request, claim))
        model = self._catalog.find(body.model)[0]
        check_token_ids(body.tokens, self._catalog.card(model), "tokens")
        text = await detokenize(model.tokenizer, body.tokens, self._frontend.limits)
        response = json_response({"prompt": text})
        claim.resize(len(response.body))
        return response

    async def models(self) -> Response:
        entry = {"object": "model", "created": self._started, "owned_by": "tailrace"}
        data = [
            {"id": name, **entry, "max_model_len": length, "parent": parent}
            for name, length, parent in self._catalog.listings()
        ]
        return json_response({"object": "list", "data": data})

    def _post(
        self, path: str, body: type[Body], handler: Callable[[Request], Awaitable[Response]]
    ) -> None:
        """Handlers parse for themselves, so the spec is told of the body."""
        place = (
            f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
        )
        schema = body.model_json_schema(ref_template=f"{place}/$defs/{{model}}")
        described = {"required": True, "content": {"application/json": {"schema": schema}}}
        self.router.post(path, openapi_extra={"requestBody": described})(handler)

    def _caller(self, request: Request) -> Caller:
        trace = request.headers.get("traceparent"), request.headers.get("tracestate")
        return Caller("http", request.scope["tenant"], *trace, is_capped=self._access.is_shared)

    def _claim(self, request: Request) -> Claim:
        claim = self._budget.claim(self._caller(request))
        request.scope["cleanup"].callback(claim.release)
        return claim

    async def _read(self, request: Request, claim: Claim) -> Any:
        body, limits = bytearray(), self._frontend.limits
        check_size(int(request.headers.get("content-length", 0)), limits)
        try:
            async for piece in request.stream():
                body += piece
                check_size(len(body), limits)
                claim.resize(parsed_size(len(body)))
        except ClientDisconnect:
            raise cancelled() from None
        claim.resize(parsed_json_size(body))
        data = parse_json(bytes(body))
        check_depth(data, limits)
        return data
