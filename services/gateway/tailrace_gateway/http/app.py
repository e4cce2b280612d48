"""The gateway's HTTP routes."""

import time
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from tailrace_gateway.access import Access
from tailrace_gateway.apis import shapes
from tailrace_gateway.apis.anthropic.requests import CountTokensBody
from tailrace_gateway.apis.encoding import Json, parse_json
from tailrace_gateway.apis.registry import APIS, Registry
from tailrace_gateway.apis.responses.store import ResponseStore
from tailrace_gateway.frontend.catalog import Listing
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.body import Body
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.long_texts import detokenize
from tailrace_gateway.frontend.input.options import TokenIds
from tailrace_gateway.frontend.input.prompts import tokenize
from tailrace_gateway.frontend.limits.budget import Claim, MemoryBudget
from tailrace_gateway.frontend.limits.checks import check_body_size, check_json_shape
from tailrace_gateway.frontend.limits.sizes import parsed_json_size, parsed_size
from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.frontend.stream import cancelled
from tailrace_gateway.http.event_stream import EventStreamResponse
from tailrace_gateway.http.openapi import add_post, described
from tailrace_gateway.http.request_log import log_entry
from tailrace_gateway.http.responses import ErrorResponse, WholeResponse, json_response
from tailrace_shared.errors import RequestError
from tailrace_shared.validation import check_token_ids

MAX_EVENT_ID_DIGITS = 19


class TokenizeBody(Body):
    """In place of `prompt`, it may have `messages` and the other fields of a chat."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


# FastAPI publishes each handler's name and docstring in /openapi.json.
class Routes:
    def __init__(
        self, frontend: Frontend, access: Access, budget: MemoryBudget, apis: Registry = APIS
    ) -> None:
        self._frontend = frontend
        self._catalog = frontend.catalog
        self._access = access
        self._budget = budget
        self._apis = apis
        self._start_time = int(time.time())
        self.router = APIRouter()
        router = self.router
        for path, route in apis.routes.items():
            add_post(router, path, route.body, self.generate)
        add_post(router, "/tokenize", TokenizeBody, self.tokenize)
        add_post(router, "/detokenize", DetokenizeBody, self.detokenize)
        add_post(router, "/v1/messages/count_tokens", CountTokensBody, self.count_tokens)
        stored = described(shapes.ResponseObject)
        router.get("/v1/responses/{response_id}", responses=stored)(self.get_response)
        stream_path = "/v1/streams/{stream_id}"
        events = described(None, streams=True)
        router.get(stream_path, responses=events, response_class=Response)(self.resume)
        router.delete(stream_path, status_code=HTTPStatus.NO_CONTENT)(self.cancel)
        router.get("/v1/models", responses=described(shapes.ModelList))(self.models)
        # A model's name may have slashes.
        router.get("/v1/models/{model:path}", responses=described(shapes.Model))(self.model)

    async def generate(self, request: Request) -> Response:
        route = self._apis.routes[request.scope["route"].path]
        entry = log_entry(request.scope)
        claim = self._claim(request)
        try:
            data = await self._read_json(request, claim)
            request_id = request.headers.get("x-request-id")
            if request_id and isinstance(data, dict):
                data["request_id"] = request_id
            parsed = await route.body.parse(data).resolve(self._frontend, claim.caller)
            entry.clients_id = parsed.options.request_id
            entry.is_call = True
            stream = await self._frontend.open(parsed, claim.caller)
            claim.follow(stream)
        except RequestError as error:
            return ErrorResponse(error, route.api)
        if parsed.options.stream:
            return EventStreamResponse(stream, route.api, claim)
        return WholeResponse(stream, route.api)

    async def resume(self, stream_id: str, request: Request) -> Response:
        last_event_id = parse_event_id(request.headers.get("last-event-id") or "0")
        claim = self._claim(request)
        stream = await self._frontend.resume(stream_id, claim.caller)
        claim.follow(stream)
        try:
            api = self._apis.api_for_resume(stream.call.writer)
        except RequestError as error:
            stream.refuse(error)
            raise
        is_event_source = request.headers.get("accept") == "text/event-stream"
        return EventStreamResponse(
            stream, api, claim, last_event_id=last_event_id, is_event_source=is_event_source
        )

    async def cancel(self, stream_id: str, request: Request) -> Response:
        await self._frontend.cancel(stream_id, self._caller(request))
        return Response(status_code=HTTPStatus.NO_CONTENT)

    async def get_response(self, response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise RequestError("stream is not supported here: use /v1/streams", "stream")
        claim = self._claim(request)
        stored = await ResponseStore(self._frontend, claim.caller).find(response_id, "response_id")
        response = json_response(stored.response)
        claim.resize(len(response.body))
        return response

    async def count_tokens(self, request: Request) -> Response:
        body = CountTokensBody.parse(await self._read_json(request, self._claim(request)))
        model, _ = self._catalog.find(body.model)
        limits = self._frontend.limits
        token_ids = await tokenize(model, body.to_chat(), limits, add_special_tokens=None)
        return json_response({"input_tokens": len(token_ids)})

    async def tokenize(self, request: Request) -> Response:
        claim = self._claim(request)
        data = await self._read_json(request, claim)
        body = TokenizeBody.parse(data)
        model, _ = self._catalog.find(body.model)
        token_ids = await tokenize(
            model,
            Chat.parse(data) if body.prompt is None else body.prompt,
            self._frontend.limits,
            add_special_tokens=body.add_special_tokens,
        )
        token_texts = None
        if body.return_token_strs:
            token_texts = [model.tokenizer.token_text(token_id) for token_id in token_ids]
        response = json_response(
            {
                "count": len(token_ids),
                "max_model_len": self._catalog.card(model).max_model_len,
                "tokens": token_ids,
                "token_strs": token_texts,
            }
        )
        claim.resize(len(response.body))
        return response

    async def detokenize(self, request: Request) -> Response:
        claim = self._claim(request)
        body = DetokenizeBody.parse(await self._read_json(request, claim))
        model, _ = self._catalog.find(body.model)
        check_token_ids(body.tokens, self._catalog.card(model), "tokens")
        text = await detokenize(model.tokenizer, body.tokens, self._frontend.limits)
        response = json_response({"prompt": text})
        claim.resize(len(response.body))
        return response

    async def models(self) -> Response:
        data = [self._describe(listing) for listing in self._catalog.listings()]
        return json_response({"object": "list", "data": data})

    async def model(self, model: str) -> Response:
        for listing in self._catalog.listings():
            if listing.name == model:
                return json_response(self._describe(listing))
        raise self._catalog.unknown_name_error(model)

    def _describe(self, listing: Listing) -> Json:
        return {
            "id": listing.name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "tailrace",
            "max_model_len": listing.max_model_len,
            "parent": listing.parent,
        }

    def _caller(self, request: Request) -> Caller:
        entry = log_entry(request.scope)
        return Caller(
            route=entry.route,
            key_name=entry.key_name,
            public_id=entry.public_id,
            transport="http",
            tenant=request.scope["tenant"],
            traceparent=request.headers.get("traceparent"),
            tracestate=request.headers.get("tracestate"),
            shares_gateway=self._access.is_shared,
        )

    def _claim(self, request: Request) -> Claim:
        """A claim on the memory budget that lasts until the response has been sent."""
        claim = self._budget.claim(self._caller(request))
        request.scope["cleanup"].callback(claim.release)
        return claim

    async def _read_json(self, request: Request, claim: Claim) -> Any:
        limits = self._frontend.limits
        check_body_size(int(request.headers.get("content-length", 0)), limits)
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                check_body_size(len(body), limits)
                claim.resize(parsed_size(len(body)))
        except ClientDisconnect:
            raise cancelled() from None
        claim.resize(parsed_json_size(body))
        data = parse_json(bytes(body))
        check_json_shape(data, limits)
        if isinstance(data, dict) and isinstance(data.get("model"), str):
            log_entry(request.scope).model = data["model"]
        return data


def parse_event_id(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= MAX_EVENT_ID_DIGITS):
        raise RequestError("Last-Event-ID must be the id of one of the stream's events")
    return int(text)
