"""The JSON APIs that a gateway serves. To add one, add it to APIS."""

from http import HTTPStatus
from typing import NamedTuple

from tailrace_gateway.apis.anthropic.api import ANTHROPIC
from tailrace_gateway.apis.base import JsonAPI, RequestBody
from tailrace_gateway.apis.openai.api import OPENAI
from tailrace_gateway.apis.responses.api import RESPONSES
from tailrace_gateway.apis.scoring.api import SCORING
from tailrace_gateway.frontend.request import WriterSpec
from tailrace_gateway.frontend.resume import UNNAMED_WRITER
from tailrace_shared.errors import RequestError

GRPC_WRITER = "grpc"


class Route(NamedTuple):
    api: JsonAPI
    body: type[RequestBody]


class Registry:
    def __init__(self, *apis: JsonAPI) -> None:
        self.routes: dict[str, Route] = {}  # by path
        self._apis = {api.name: api for api in apis}
        for api in apis:
            for path, body in api.routes.items():
                self.routes[path] = Route(api, body)

    def api_for_path(self, path: str) -> JsonAPI:
        """The API whose errors a path has. That is the API of the route at it or above it."""
        for route_path, route in self.routes.items():
            if f"{path}/".startswith(f"{route_path}/"):
                return route.api
        return OPENAI

    def api_for_resume(self, writer: WriterSpec) -> JsonAPI:
        """The API in which a stored call is resumed over HTTP."""
        if writer.name in (UNNAMED_WRITER, GRPC_WRITER):
            return OPENAI
        if writer.name not in self._apis:
            raise RequestError(
                f"this gateway does not serve the stream's API, {writer.name}",
                status=HTTPStatus.NOT_FOUND,
            )
        return self._apis[writer.name]


APIS = Registry(OPENAI, RESPONSES, ANTHROPIC, SCORING)
