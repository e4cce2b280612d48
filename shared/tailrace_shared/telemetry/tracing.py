"""OpenTelemetry. Until `configure` finds an endpoint, spans cost next to nothing."""

import contextlib
import os
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any
from urllib.parse import urlsplit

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
    exporters = [make_exporter(name, endpoint) for name in exporter_names(endpoint)]
    if not exporters:
        yield
        return
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        provider.shutdown()


def exporter_names(endpoint: str | None) -> list[str]:
    listed = os.getenv("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if "none" in listed:
        return []
    has_endpoint = endpoint or otlp_variable("ENDPOINT")
    if endpoint or (has_endpoint and not listed):
        listed.append("otlp")
    return list(dict.fromkeys(listed))


def make_exporter(name: str, endpoint: str | None) -> Any:
    if name == "otlp":
        return make_otlp_exporter(endpoint)
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name not in installed.names:
        raise StartupError(
            f"OTEL_TRACES_EXPORTER names {name}, which is not installed: use otlp, console or "
            "none, or install that exporter's package"
        )
    return installed[name].load()()


def make_otlp_exporter(endpoint: str | None) -> Any:
    protocol = otlp_variable("PROTOCOL") or "grpc"
    if protocol not in EXPORTERS:
        raise StartupError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol}"
        )
    module = import_module(
        f"opentelemetry.exporter.otlp.proto.{EXPORTERS[protocol]}.trace_exporter"
    )
    return module.OTLPSpanExporter(collector_url(endpoint, protocol) if endpoint else None)


def collector_url(endpoint: str, protocol: str) -> str:
    """Over HTTP, a URL with no path is a base URL, as in OTEL_EXPORTER_OTLP_ENDPOINT."""
    # vLLM accepts grpc:// for a collector without TLS, which the exporter spells http://.
    url = endpoint.replace("grpc://", "http://")
    if protocol == "grpc" or urlsplit(url).path.strip("/"):
        return url
    return url.rstrip("/") + "/v1/traces"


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
