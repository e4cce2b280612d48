"""Finds out who is calling, and refuses an RPC that has no valid API key."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import grpc
from grpc.aio import ServerInterceptor, ServicerContext

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.request import Caller
from tailrace_shared.errors import RequestError
from tailrace_shared.telemetry.logs import log_request

Context = ServicerContext[Any, Any]
HEALTH_SERVICE = "/grpc.health.v1.Health/"
MAX_LOGGED_METHOD = 200
# gRPC does not tell a handler which method it serves.
current_method = ContextVar[str | None]("current_method", default=None)


def log_refusal(error: RequestError, method: str | None) -> None:
    """Log an error that came before the Frontend saw the request."""
    if not error.is_logged:
        route = method and method[:MAX_LOGGED_METHOD]
        log_request(error.status, error, door="grpc", route=route)


def caller_of(context: Context, access: Access) -> Caller:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    tenant = access.tenant(metadata.get("authorization"))
    return Caller(
        transport="grpc",
        tenant=tenant,
        route=current_method.get(),
        key_name=access.key_names.get(tenant),
        traceparent=metadata.get("traceparent"),
        tracestate=metadata.get("tracestate"),
        shares_gateway=access.is_shared,
        seconds_left=context.time_remaining(),
    )


class KeyCheck(ServerInterceptor):
    """Every service needs a key, reflection included. Only health checks do not."""

    def __init__(self, access: Access, *, logs: bool) -> None:
        self._access = access
        self._logs = logs

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        if not handler_call_details.method.startswith(HEALTH_SERVICE):
            metadata = dict(handler_call_details.invocation_metadata)
            try:
                self._access.tenant(metadata.get("authorization"))
            except RequestError as error:
                if self._logs:
                    log_refusal(error, handler_call_details.method)
                return unauthenticated_handler(error.message)
        return await continuation(handler_call_details)


def unauthenticated_handler(message: str) -> Any:
    async def refuse(requests: object, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

    return grpc.stream_stream_rpc_method_handler(refuse)
