"""Reads and writes an RPC's messages, and gives up on a client that stalls."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

import grpc
from grpc.aio import ServerInterceptor

from tailrace_gateway.grpc.callers import Context, current_method, log_refusal
from tailrace_gateway.grpc.responses import status_of
from tailrace_shared.errors import RequestError

# gRPC buffers all of a message before we learn its size, so few are read at the same time.
MAX_READS_PER_CONNECTION = 4
SLOW_READ_SECONDS = 1  # A read that takes longer no longer counts, so it holds up no others.


def client_timeout_error(action: str, seconds: float) -> RequestError:
    return RequestError(
        f"the client did not {action} within {seconds:g} seconds (--client-timeout)",
        status=HTTPStatus.REQUEST_TIMEOUT,
    )


async def write(context: Context, message: Any, seconds: float) -> None:
    """Once this has raised, nothing more may be written to the RPC."""
    try:
        async with asyncio.timeout(seconds):
            try:
                await context.write(message)
            except grpc.aio.InternalError:
                # The client has left. A write can fail a moment before gRPC cancels the RPC's task.
                await asyncio.Future()
    except TimeoutError:
        raise client_timeout_error("read its answer", seconds) from None


class RequestReader(ServerInterceptor):
    """Limits the wait for an RPC's one request, and turns a RequestError into a gRPC status.

    gRPC itself would wait for a unary request forever. So each RPC is served as if it streamed
    its requests, which is the same on the wire, and the request is read here.
    """

    def __init__(self, client_timeout: float, *, logs: bool) -> None:
        self._client_timeout = client_timeout
        self._logs = logs
        self._reads_by_peer = WeakValueDictionary[str, asyncio.Semaphore]()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler_call_details.method.startswith("/grpc.reflection."):
            return handler  # Reflection streams its requests, and raises no RequestError.

        async def serve(requests: Any, context: Any) -> Any:
            current_method.set(handler_call_details.method)
            try:
                if handler.request_streaming:
                    return await handler.stream_stream(requests, context)
                method = handler.unary_unary or handler.unary_stream
                return await method(await self._read(context), context)
            except RequestError as error:
                if self._logs:
                    log_refusal(error, handler_call_details.method)
                code, details = status_of(error)
            # Aborting waits for the client to read. Out here, the error and its frames are freed.
            return await context.abort(code, details)

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, *codecs)
        return grpc.stream_unary_rpc_method_handler(serve, *codecs)

    async def _read(self, context: Context) -> Any:
        try:
            async with self._permit_to_read(context.peer()), asyncio.timeout(self._client_timeout):
                request = await context.read()
        except TimeoutError:
            raise client_timeout_error("send its request", self._client_timeout) from None
        if request is grpc.aio.EOF:
            raise RequestError("the RPC ended with no request")
        return request

    @contextlib.asynccontextmanager
    async def _permit_to_read(self, peer: str) -> AsyncIterator[None]:
        """The permit goes back when the read ends, or after SLOW_READ_SECONDS if that is sooner."""
        reads = self._reads_by_peer.setdefault(peer, asyncio.Semaphore(MAX_READS_PER_CONNECTION))
        with contextlib.ExitStack() as permit:
            await reads.acquire()
            permit.callback(reads.release)
            timer = asyncio.get_running_loop().call_later(SLOW_READ_SECONDS, permit.close)
            try:
                yield
            finally:
                timer.cancel()
