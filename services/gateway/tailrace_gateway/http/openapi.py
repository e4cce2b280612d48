"""Describes routes for the OpenAPI spec, which FastAPI cannot do for handlers of raw JSON."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from tailrace_gateway.apis import shapes
from tailrace_gateway.frontend.input.body import Body

Responses = dict[int | str, dict[str, Any]]

EVENT_STREAM = {"text/event-stream": {"schema": {"type": "string"}}}


def described(
    shape: type | None, *, streams: bool = False, error: type = shapes.Error
) -> Responses:
    """What a route answers: JSON of this shape, or if it `streams`, server-sent events."""
    success: dict[str, Any] = {"model": shape} if shape else {}
    if streams:
        success["content"] = EVENT_STREAM
    return {200: success, "default": {"model": error, "description": "An error."}}


def add_post(
    router: APIRouter,
    path: str,
    body: type[Body],
    handler: Callable[[Request], Awaitable[Response]],
) -> None:
    escaped_path = path.replace("/", "~1")  # as a JSON pointer spells it
    pointer = f"#/paths/{escaped_path}/post/requestBody/content/application~1json/schema"
    schema = body.model_json_schema(ref_template=f"{pointer}/$defs/{{model}}")
    request_body = {"required": True, "content": {"application/json": {"schema": schema}}}
    responses = described(
        shapes.BY_PATH.get(path),
        streams=path in shapes.STREAMING_PATHS,
        error=shapes.AnthropicError if path.startswith("/v1/messages") else shapes.Error,
    )
    router.post(path, openapi_extra={"requestBody": request_body}, responses=responses)(handler)
