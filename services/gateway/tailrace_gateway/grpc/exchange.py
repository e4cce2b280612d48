"""One RPC's reads and writes, under the limits on its client's time and memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

import grpc
from grpc.aio import ServerInterceptor

from tailrace_gateway.grpc.callers import Context
from tailrace_gateway.grpc.responses import status_of
from tailrace_shared.errors import RequestError

# gRPC takes in all of a message before its size is known, so a connection's requests take turns.
READS_AT_ONCE = 4
TURN_SECONDS = 1  # after which a slow request no longer holds up the next


def stalled(what: str, seconds: float) -> RequestError:
    return RequestError(
        f"the client did not {what} within {seconds:g} seconds (--client-timeout)",
        status=HTTPStatus.REQUEST_TIMEOUT,
    )


async def write(context: Context, message: Any, seconds: float) -> None:
    """Nothing more may be written once this has raised."""
    try:
        async with asyncio.timeout(seconds):
            await context.write(message)
    except TimeoutError:
        raise stalled("read its answer", seconds) from None


class Exchange(ServerInterceptor):
    """Limits the wait for an RPC's one request, and turns a RequestError into its status.

    gRPC waits for a unary request without end. So each RPC is served as if it streamed its
    requests, which is the same on the wire, and the request is read here.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()  # by connection

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith("/grpc.reflection."):
            return handler  # reflection streams its requests, and raises no RequestError

        async def serve(requests: Any, context: Any) -> Any:
            try:
                if handler.request_streaming:
                    return await handler.stream_stream(requests, context)
                method = handler.unary_unary or handler.unary_stream
                return await method(await self._read(context), context)
            except RequestError as error:
                status = status_of(error)
            # After the error is let go, with all that it holds: this waits for the client to read.
            return await context.abort(*status)

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, *codecs)
        return grpc.stream_unary_rpc_method_handler(serve, *codecs)

    async def _read(self, context: Context) -> Any:
        try:
            async with self._turn(context.peer()), asyncio.timeout(self._seconds):
                request = await context.read()
        except TimeoutError:
            raise stalled("send its request", self._seconds) from None
        if request is grpc.aio.EOF:
            raise RequestError("the RPC ended with no request")
        return request

    @contextlib.asynccontextmanager
    async def _turn(self, peer: str) -> AsyncIterator[None]:
        turns = self._turns.setdefault(peer, asyncio.Semaphore(READS_AT_ONCE))
        with contextlib.ExitStack() as held:
            await turns.acquire()
            held.callback(turns.release)
            lapse = asyncio.get_running_loop().call_later(TURN_SECONDS, held.close)
            try:
                yield
            finally:
                lapse.cancel()
