"""One RPC's reads and writes, under the limits on its client's time and memory."""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import grpc
from grpc.aio import ServerInterceptor

from tailrace_gateway.grpc.callers import Context
from tailrace_gateway.grpc.responses import status_of
from tailrace_shared.errors import RequestError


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

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None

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

        if handler_call_details.method.startswith("/grpc.reflection."):
            return handler  # its methods are generators, and they stream their requests
        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(serve, *codecs)
        return grpc.stream_unary_rpc_method_handler(serve, *codecs)

    async def _read(self, context: Context) -> Any:
        try:
            async with asyncio.timeout(self._seconds):
                request = await context.read()
        except TimeoutError:
            raise stalled("send its request", self._seconds) from None
        if request is grpc.aio.EOF:
            raise RequestError("the RPC ended with no request")
        return request
