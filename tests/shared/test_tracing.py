"""Which exporters the flag and the OTEL_* variables choose."""

import pytest

from tailrace_shared.errors import StartupError
from tailrace_shared.telemetry import tracing

URL = "http://127.0.0.1:4318"


@pytest.mark.parametrize(
    ("listed", "variable", "flag", "want"),
    [
        ("", "", None, []),
        ("", URL, None, ["otlp"]),
        ("", "", URL, ["otlp"]),
        ("console", URL, None, ["console"]),
        ("console", "", URL, ["console", "otlp"]),
        ("OTLP, console", "", URL, ["otlp", "console"]),
        ("none", URL, URL, []),
    ],
)
def test_the_exporters(monkeypatch, listed, variable, flag, want):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", listed)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", variable)
    assert tracing.exporter_names(flag) == want


def test_an_exporter_is_found_by_its_name_or_refused():
    assert type(tracing.make_exporter("console", None)).__name__ == "ConsoleSpanExporter"
    with pytest.raises(StartupError, match="names zipkin, which is not installed"):
        tracing.make_exporter("zipkin", None)


@pytest.mark.parametrize(
    ("given", "protocol", "want"),
    [
        (URL, "http/protobuf", f"{URL}/v1/traces"),
        (f"{URL}/", "http/protobuf", f"{URL}/v1/traces"),
        (f"{URL}/own/path", "http/protobuf", f"{URL}/own/path"),
        ("grpc://127.0.0.1:4317", "grpc", "http://127.0.0.1:4317"),
    ],
)
def test_the_flag_takes_a_base_url(given, protocol, want):
    assert tracing.collector_url(given, protocol) == want
