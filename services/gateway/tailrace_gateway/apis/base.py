"""What an API supplies to the gateway."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tailrace_gateway.apis.encoding import Json
from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.frontend import Frontend
from tailrace_gateway.frontend.input.body import Body
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.output.usage import Usage
from tailrace_gateway.frontend.request import Caller, FrontendRequest
from tailrace_shared.errors import RequestError

Output = TypeVar("Output")


class RequestBody(Body):
    """An API's parser: the fields of one route's body, and what they mean to the Frontend."""

    @abstractmethod
    def to_request(self) -> FrontendRequest: ...

    async def resolve(self, frontend: Frontend, caller: Caller) -> FrontendRequest:
        """This is what transports call. A body that refers to stored calls fetches them here."""
        return self.to_request()


class ResponseWriter(ABC, Generic[Output]):
    """Writes one call's response in an API's own format.

    A writer is used once: either for `whole`, or for `opening`, then `chunks` any number of times,
    and then `closing`.

    A stream is resumed by making a new writer, on any gateway, and replaying every delta through
    it. So its chunks must depend only on the call and on the sequence of deltas. They must not
    depend on the clock, on random numbers, or on how the deltas were split between `chunks` calls.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.options = call.response_options
        self.usage = Usage(call)  # A subclass adds each delta to it.

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Output:
        """The response of a call that is not streamed. Each choice's deltas are joined into one."""

    def opening(self) -> list[Output]:
        """The chunks that a stream begins with, before any token."""
        return []

    def chunks(self, deltas: Sequence[Delta]) -> list[Output]:
        """The chunks for these deltas. Only a writer whose parser allows `stream` needs this."""
        raise NotImplementedError(f"{type(self).__name__} cannot write a stream")

    def closing(self) -> list[Output]:
        """The chunks that a stream ends with, if every choice has finished."""
        return []

    def failure(self, error: RequestError) -> list[Output]:
        """The chunks that a failed stream ends with, unless that is just the API's error body."""
        return []


@dataclass(frozen=True, kw_only=True)
class JsonAPI:
    """An API whose routes are served over HTTP, as lines of batch files, and as Kafka jobs."""

    name: str  # Its parsers put this in each WriterSpec. It is stored, so it must never change.
    routes: Mapping[str, type[RequestBody]]  # by path; each takes POST
    make_writer: Callable[[Call], ResponseWriter[Json]]
    error_body: Callable[[RequestError], Json]
    encode_event: Callable[[Json], bytes]  # one chunk or error as a server-sent event, with no id
    end_of_stream: bytes = b""  # sent after a stream's last event
