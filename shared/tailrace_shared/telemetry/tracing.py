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


def otlp_variable(name: str) -> str | None:
    """One of the exporter's standard variables. The one for traces wins over the general one."""
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


@contextlib.contextmanager
def configure(service: str, endpoint: str | None) -> Iterator[None]:
    """Export spans during the block, if the flag or the OTEL_* variables ask for it."""
    exporter = os.getenv("OTEL_TRACES_EXPORTER")
    if exporter == "none" or not (endpoint or otlp_variable("ENDPOINT") or exporter == "otlp"):
        yield
        return
    protocol = otlp_variable("PROTOCOL") or "grpc"
    if protocol not in EXPORTERS:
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
    # vLLM accepts grpc:// for a collector without TLS, which the exporter spells http://.
    address = endpoint.replace("grpc://", "http://") if endpoint else None
    provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter(address)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def parent(traceparent: str | None, tracestate: str | None = None) -> Context:
    """The context that a caller's W3C headers name. Malformed headers start a new trace."""
    return W3C.extract({"traceparent": traceparent or "", "tracestate": tracestate or ""})


def traceparent(span: trace.Span) -> str:
    carrier: dict[str, str] = {}
    W3C.inject(carrier, trace.set_span_in_context(span))
    return carrier.get("traceparent", "")


def trace_id(span: trace.Span) -> str | None:
    context = span.get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None


def messaging(operation: str, topic: str, partition: int) -> dict[str, str]:
    """The standard attributes of a span that sends or receives on the bus."""
    return {
        "messaging.system": "kafka" if "." in topic else "memory",
        "messaging.operation.type": operation,
        "messaging.destination.name": topic,
        "messaging.destination.partition.id": str(partition),
    }


def finish(span: trace.Span, status: int) -> None:
    """End a span. It records an error's status but not its message, which may quote a prompt."""
    if status >= 400:
        span.set_attribute("error.type", str(status))
    if status >= 500:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
