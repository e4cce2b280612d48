"""OpenTelemetry. Until `configure` finds an endpoint, spans cost next to nothing."""

import contextlib
import os
from collections.abc import Iterator
from importlib import import_module

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tailrace_shared.errors import StartupError

tracer = trace.get_tracer("tailrace")
W3C = TraceContextTextMapPropagator()
EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}


def variable(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


@contextlib.contextmanager
def configure(service: str, endpoint: str | None) -> Iterator[None]:
    exporter = os.getenv("OTEL_TRACES_EXPORTER")
    if exporter == "none" or not (endpoint or variable("ENDPOINT") or exporter == "otlp"):
        yield
        return
    if (protocol := variable("PROTOCOL") or "grpc") not in EXPORTERS:
        raise StartupError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol}"
        )
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    module = import_module(
        f"opentelemetry.exporter.otlp.proto.{EXPORTERS[protocol]}.trace_exporter"
    )
    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    address = endpoint and endpoint.replace("grpc://", "http://")  # vLLM's way to say no TLS
    provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter(address)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def parent(traceparent: str | None, tracestate: str | None = None) -> Context:
    """A header that is malformed starts a new trace."""
    return W3C.extract({"traceparent": traceparent or "", "tracestate": tracestate or ""})


def traceparent(span: trace.Span) -> str:
    carrier: dict[str, str] = {}
    W3C.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def trace_id(span: trace.Span) -> str | None:
    context = span.get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None


def messaging(operation: str, topic: str, partition: int) -> dict[str, str]:
    return {
        "messaging.system": "kafka" if "." in topic else "memory",
        "messaging.operation.type": operation,
        "messaging.destination.name": topic,
        "messaging.destination.partition.id": str(partition),
    }


def finish(span: trace.Span, status: int) -> None:
    """Only the status is kept of an error: its message may quote the request."""
    if status >= 400:
        span.set_attribute("error.type", str(status))
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
