"""The HTTP routes."""

import time
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tailrace_gateway.frontend.call import Model
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.stream import cancelled
from tailrace_gateway.http.responses import GenerationResponse, error_response, json_response
from tailrace_gateway.openai_api.requests import BODIES, MAX_BODY_BYTES, parse_json
from tailrace_gateway.openai_api.responses import Json
from tailrace_shared.errors import RequestError, UnavailableError, internal_error


def create_app(frontend: Frontend) -> FastAPI:
    app = FastAPI(title="Tailrace", openapi_url=None)
    started = int(time.time())

    async def generate(request: Request) -> Response:
        data = parse_json(await read_body(request))
        if isinstance(data, dict) and (request_id := request.headers.get("x-request-id")):
            data["request_id"] = request_id
        body = BODIES[request.scope["route"].path].parse(data)
        call = await frontend.prepare(body.source(), body)
        return GenerationResponse(await frontend.start(call), sse=body.stream)

    for path in BODIES:
        app.post(path)(generate)

    @app.get("/v1/streams/{stream_id}")
    async def resume(stream_id: str, request: Request) -> Response:
        seen = last_event_id(request)
        return GenerationResponse(await frontend.resume(stream_id), sse=True, last_event_id=seen)

    @app.delete("/v1/streams/{stream_id}")
    async def cancel(stream_id: str) -> Response:
        await frontend.cancel(stream_id)
        return Response(status_code=HTTPStatus.NO_CONTENT)

    @app.get("/v1/models")
    async def models() -> Response:
        entry = {"object": "model", "created": started, "owned_by": "tailrace"}
        data = [
            {"id": name, **entry, "max_model_len": frontend.max_model_len(model)}
            for model in frontend.models
            for name in model.names
        ]
        return json_response({"object": "list", "data": data})

    @app.get("/health")
    async def health() -> Response:
        report = {model.names[0]: model_health(frontend, model) for model in frontend.models}
        # One model without engines must not take the gateway, and the others, out of service.
        ready = [bool(each["engines"]) for each in report.values()]
        status = "ok" if all(ready) else "degraded" if any(ready) else "unavailable"
        code = HTTPStatus.OK if any(ready) else HTTPStatus.SERVICE_UNAVAILABLE
        return json_response({"status": status, "models": report}, code)

    for kind in RequestError, HTTPException, Exception:
        app.add_exception_handler(kind, handle_error)
    return app


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(RequestError(error.detail, status=error.status_code))
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, RequestError):
        error = internal_error()
    return error_response(error)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise RequestError(
                    f"the request must be at most {MAX_BODY_BYTES} bytes",
                    status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                )
    except ClientDisconnect:
        raise cancelled() from None
    return bytes(body)


def last_event_id(request: Request) -> int:
    text = request.headers.get("last-event-id") or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise RequestError("Last-Event-ID must be the id of one of the stream's events")
    return int(text)


def model_health(frontend: Frontend, model: Model) -> Json:
    try:
        engines = frontend.engines(model)
    except UnavailableError as error:
        return {"engines": [], "error": error.message}
    return {
        "engines": [
            {
                "id": engine.engine_id,
                "partitions": list(engine.request_partitions),
                "running": engine.load.running,
                "waiting": engine.load.waiting,
                "kv_cache_usage": engine.load.kv_cache_usage,
            }
            for engine in engines
        ]
    }
