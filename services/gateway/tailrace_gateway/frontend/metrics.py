"""A call's span, metrics and log line, as its client saw it. None of them holds its text."""

import time

import structlog
from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter, Histogram

from tailrace_gateway.frontend.call import Call, Caller
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST
from tailrace_shared.errors import RequestError
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import SECONDS, TOKENS

log = structlog.get_logger()


class GatewayMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"vllm:{name}", about, ["model_name"], registry=registry, buckets=buckets
            )

        self.first_token = histogram("time_to_first_token_seconds", "From arrival.", SECONDS)
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to the end.", SECONDS)
        self.prompt = histogram("request_prompt_tokens", "Of each sequence.", TOKENS)
        self.generated = histogram("request_generation_tokens", "Of each sequence.", TOKENS)
        labels = ["model_name", "finished_reason"]
        self.finished = Counter("vllm:request_success", "Sequences.", labels, registry=registry)
        self.calls = Counter("tailrace:calls", "By outcome.", ["door", "status"], registry=registry)


class Observation:
    def __init__(
        self, metrics: GatewayMetrics, caller: Caller, operation: str, *, logs: bool
    ) -> None:
        self._metrics, self._caller, self._operation, self._logs = metrics, caller, operation, logs
        self._began, self._counts = time.monotonic(), dict[int, int]()
        self._call: Call | None = None
        self._reasons: list[str] = []
        self.span = tracing.tracer.start_span(
            operation,
            tracing.parent(caller.traceparent, caller.tracestate),
            trace.SpanKind.CONSUMER if caller.door == "kafka" else trace.SpanKind.SERVER,
            {"gen_ai.operation.name": operation, "tailrace.door": caller.door},
        )

    def accepted(self, call: Call) -> None:
        self._call, self._model = call, call.model.names[0]
        if self.span.is_recording():
            sampling = call.requests[0].sampling
            self.span.update_name(f"{self._operation} {self._model}")
            self.span.set_attributes(
                {
                    "gen_ai.provider.name": "tailrace",
                    "gen_ai.request.model": call.presentation.model_name,
                    "gen_ai.request.max_tokens": sampling.max_tokens,
                    "gen_ai.request.temperature": sampling.temperature,
                    "gen_ai.request.top_p": sampling.top_p,
                    "gen_ai.request.choice.count": call.n,
                    "gen_ai.response.id": call.presentation.request_id,
                    "gen_ai.usage.input_tokens": sum(map(len, call.prompts)),
                }
            )

    def delta(self, delta: Delta) -> None:
        if (count := self._counts.get(delta.index)) is None:
            self._metrics.first_token.labels(self._model).observe(time.monotonic() - self._began)
        self._counts[delta.index] = count = (count or 0) + len(delta.token_ids)
        if delta.finish_reason and self._call:
            metrics, model = self._metrics, self._model
            self._reasons.append(delta.finish_reason)
            reason = "length" if delta.finish_reason == "length" and not delta.embedding else "stop"
            metrics.finished.labels(model, reason).inc()
            metrics.latency.labels(model).observe(time.monotonic() - self._began)
            metrics.prompt.labels(model).observe(len(self._call.requests[delta.index].prompt))
            metrics.generated.labels(model).observe(count)

    def end(self, error: RequestError | None) -> None:
        call, span, made = self._call, self.span, sum(self._counts.values())
        status = (
            error.status
            if error and not (call and len(self._reasons) == len(call.requests))
            else 200
        )
        self._metrics.calls.labels(self._caller.door, status).inc()
        if call and status == CLIENT_CLOSED_REQUEST:
            self._metrics.finished.labels(self._model, "abort").inc(
                len(call.requests) - len(self._reasons)
            )
        span.set_attribute("gen_ai.usage.output_tokens", made)
        span.set_attribute("gen_ai.response.finish_reasons", self._reasons)
        tracing.finish(span, status)
        if self._logs:
            log.info(
                "request ended",
                request_id=call and call.presentation.request_id,
                trace_id=tracing.trace_id(span),
                door=self._caller.door,
                tenant=self._caller.tenant,
                status=status,
                output_tokens=made,
                seconds=round(time.monotonic() - self._began, 3),
            )
