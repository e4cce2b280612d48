"""Finds out who is calling, and refuses an RPC that has no valid API key."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServerInterceptor, ServicerContext

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError

Context = ServicerContext[Any, Any]
HEALTH_SERVICE = "/grpc.health.v1.Health/"


def caller_of(context: Context, access: Access) -> Caller:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return Caller(
        transport="grpc",
        tenant=access.tenant(metadata.get("authorization")),
        traceparent=metadata.get("traceparent"),
        tracestate=metadata.get("tracestate"),
        shares_gateway=access.is_shared,
        seconds_left=context.time_remaining(),
    )


class KeyCheck(ServerInterceptor):
    """Every service needs a key, reflection included. Only health checks do not."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if not handler_call_details.method.startswith(HEALTH_SERVICE):
            metadata = dict(handler_call_details.invocation_metadata)
            try:
                self._access.tenant(metadata.get("authorization"))
            except RequestError as error:
                return unauthenticated_handler(error.message)
        return await continuation(handler_call_details)


def unauthenticated_handler(message: str) -> Any:
    async def refuse(requests: object, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

    return grpc.stream_stream_rpc_method_handler(refuse)
