"""What the calls of pipelines and of jobs have in common."""

from http import HTTPStatus

from tailrace_gateway.frontend.request import Caller
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST
from tailrace_shared.bus.kafka.records import Record

RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 8
# Failures that are not the record's own fault.
RETRYABLE_STATUSES = (
    HTTPStatus.GONE,
    CLIENT_CLOSED_REQUEST,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


def caller_of(record: Record, *, tenant: str) -> Caller:
    headers = {name: value.decode("latin-1") for name, value in record.headers if value}
    return Caller(
        transport="kafka",
        tenant=tenant,
        traceparent=headers.get("traceparent"),
        tracestate=headers.get("tracestate"),
        is_job=True,
    )
