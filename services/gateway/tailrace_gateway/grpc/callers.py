"""Who is calling."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc.aio import ServerInterceptor, ServicerContext

from tailrace_gateway.access import Access
from tailrace_gateway.frontend.call import Caller
from tailrace_shared.errors import RequestError

Context = ServicerContext[Any, Any]
OPEN_SERVICE = "/grpc.health.v1.Health/"


def caller_of(context: Context, access: Access) -> Caller:
    sent: dict[str, Any] = dict(context.invocation_metadata() or ())
    trace = sent.get("traceparent"), sent.get("tracestate")
    tenant = access.tenant(sent.get("authorization"))
    return Caller(
        "grpc", tenant, *trace, is_capped=access.is_shared, seconds_left=context.time_remaining()
    )


class KeyCheck(ServerInterceptor):
    """Guards reflection too."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if not handler_call_details.method.startswith(OPEN_SERVICE):
                self._access.tenant(
                    dict(handler_call_details.invocation_metadata).get("authorization")
                )
        except RequestError as error:
            message = error.message

            async def refuse(requests: object, context: Any) -> None:
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)
