"""vLLM's routes that load and unload LoRA adapters while the engines run."""

from http import HTTPStatus
from typing import Protocol

import structlog
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from tailrace_gateway.access import Access
from tailrace_gateway.apis.encoding import parse_json
from tailrace_gateway.frontend.input.body import Body
from tailrace_gateway.http.openapi import add_post
from tailrace_shared.errors import RequestError, TooLargeError

log = structlog.get_logger()

MAX_BODY_BYTES = 64 << 10


class UnloadAdapterBody(Body):
    # Metrics list the names with commas between them.
    lora_name: str = Field(min_length=1, max_length=256, pattern=r"^[^,\x00-\x1f]+$")


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1, max_length=4096, pattern=r"^[^\x00]+$")
    load_inplace: bool = False
    model: str | None = None  # the base model, if several generate


class AdapterHost(Protocol):
    """The engines of this process. Both methods raise RequestError."""

    async def load_adapter(
        self, name: str, source: str, *, model: str | None = None, replaces: bool = False
    ) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...


class AdapterRoutes:
    def __init__(self, access: Access, host: AdapterHost | None) -> None:
        """A gateway that runs alone has no `host`."""
        self._access = access
        self._host = host
        self.router = APIRouter(default_response_class=PlainTextResponse)
        add_post(self.router, "/v1/load_lora_adapter", LoadAdapterBody, self.load_lora_adapter)
        add_post(
            self.router, "/v1/unload_lora_adapter", UnloadAdapterBody, self.unload_lora_adapter
        )

    async def load_lora_adapter(self, request: Request) -> Response:
        host = self._allowed_host()
        body = LoadAdapterBody.parse(await read_small_json(request))
        name = body.lora_name
        await host.load_adapter(name, body.lora_path, model=body.model, replaces=body.load_inplace)
        log.info("loaded an adapter", adapter=name, path=body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload_lora_adapter(self, request: Request) -> Response:
        host = self._allowed_host()
        name = UnloadAdapterBody.parse(await read_small_json(request)).lora_name
        await host.unload_adapter(name)
        log.info("unloaded an adapter", adapter=name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    def _allowed_host(self) -> AdapterHost:
        if self._host is None:
            raise RequestError(
                "a gateway holds no adapters: send this to the --port of each engine",
                status=HTTPStatus.NOT_FOUND,
            )
        if not self._access.may_change_adapters:
            raise RequestError(
                "adapters cannot be changed: start the server with --allow-runtime-lora-updating",
                status=HTTPStatus.FORBIDDEN,
            )
        return self._host


async def read_small_json(request: Request) -> object:
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError(f"the request must be at most {MAX_BODY_BYTES} bytes")
    return parse_json(body)
