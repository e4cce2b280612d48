"""Reads earlier responses back. Each is stored as a resumable call is, so the bus is the store."""

from http import HTTPStatus
from typing import NamedTuple

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.apis.responses.ids import RESPONSE_PREFIX, find_item
from tailrace_gateway.apis.responses.stored_images import with_images
from tailrace_gateway.apis.responses.writer import API_NAME, ResponsesWriter
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError, UnknownStreamError

MAX_RESPONSES_PER_REQUEST = 256  # Each one costs a read from the bus.


class StoredResponse(NamedTuple):
    input: list[Json]  # with the items of the responses before it
    response: Json


class ResponseStore:
    """It serves one request. A response that is still running is waited for."""

    def __init__(self, frontend: Frontend, caller: Caller) -> None:
        self._frontend = frontend
        self._caller = caller
        self._found: dict[str, StoredResponse] = {}

    async def find(self, response_id: str, param: str) -> StoredResponse:
        if response_id not in self._found:
            if len(self._found) >= MAX_RESPONSES_PER_REQUEST:
                raise RequestError(
                    f"input may refer to at most {MAX_RESPONSES_PER_REQUEST} responses", param
                )
            try:
                self._found[response_id] = await self._read(response_id)
            except RequestError as error:
                if error.status == HTTPStatus.SERVICE_UNAVAILABLE:
                    raise
                raise not_found(f"the response {response_id[:200]!r}", param) from error
        return self._found[response_id]

    async def find_item(self, item_id: str) -> Json:
        place = find_item(item_id)
        if place:
            output: list[Json] = (await self.find(place.response_id, "input")).response["output"]
            if place.position < len(output):
                return output[place.position]
        raise not_found(f"the item {item_id[:200]!r}", "input")

    async def _read(self, response_id: str) -> StoredResponse:
        stream_id = response_id.removeprefix(RESPONSE_PREFIX)
        with await self._frontend.resume(stream_id, self._caller) as stream:
            call = stream.call
            if call.writer.name != API_NAME:
                raise UnknownStreamError
            response = ResponsesWriter(call).whole(await stream.collect())
        return StoredResponse(with_images(call.writer.options["input"], call), response)


def not_found(what: str, param: str) -> RequestError:
    return RequestError(
        f"{what} was not found: it was not stored, did not finish, or is older than "
        "--resume-window; send its items instead",
        param,
        HTTPStatus.NOT_FOUND,
    )
