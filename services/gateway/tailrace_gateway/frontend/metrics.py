"""A call's span, metrics and log line, as its client saw it. None of them holds its text."""

import os
import time
from http import HTTPStatus

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter, Histogram

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.output.delta import Delta
from tailrace_gateway.frontend.request import Caller, FrontendRequest
from tailrace_gateway.frontend.stream import CLIENT_CLOSED_REQUEST
from tailrace_shared.errors import RequestError
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.logs import log_request
from tailrace_shared.telemetry.metrics import SECONDS, TOKENS

MAX_LOGGED_NAME = 200


class GatewayMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, description, ["model_name"], registry=registry, buckets=buckets)

        self.time_to_first_token = histogram(
            "vllm:time_to_first_token_seconds",
            "Time from a call's arrival to the first token of each sequence.",
            SECONDS,
        )
        self.latency = histogram(
            "vllm:e2e_request_latency_seconds",
            "Time from a call's arrival to the end of each sequence.",
            SECONDS,
        )
        self.time_per_output_token = histogram(
            "vllm:request_time_per_output_token_seconds",
            "Mean time between the tokens of each finished sequence.",
            SECONDS,
        )
        self.prompt_tokens = histogram(
            "vllm:request_prompt_tokens", "Prompt tokens of each finished sequence.", TOKENS
        )
        self.generation_tokens = histogram(
            "vllm:request_generation_tokens", "Generated tokens of each finished sequence.", TOKENS
        )
        self.finished_sequences = Counter(
            "vllm:request_success",
            "Finished sequences, by the reason why they finished.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        self.calls = Counter(
            "tailrace:calls",
            "Finished calls, by how they arrived (door) and by their HTTP status.",
            ["door", "status"],
            registry=registry,
        )


def operation_name(request: FrontendRequest) -> str:
    """The request's kind, in the words of OpenTelemetry's gen_ai conventions."""
    if request.task != "generate":
        return "embeddings" if request.task == "embed" else request.task
    return "chat" if request.chat else "text_completion"


class CallObserver:
    """Follows one call from its arrival. A call that is refused goes straight to `on_end`."""

    def __init__(
        self, metrics: GatewayMetrics, request: FrontendRequest, caller: Caller, *, logs: bool
    ) -> None:
        self._metrics = metrics
        self._caller = caller
        self._operation = operation_name(request)
        self._logs = logs
        self._arrival_time = time.monotonic()
        self._call: Call | None = None
        self._model_name = ""
        self._asked_model = request.options.model
        self._request_id = (
            request.options.request_id or caller.public_id.hex() or os.urandom(8).hex()
        )
        self._num_cached_tokens = 0
        self._first_token_seconds: dict[int, float] = {}  # by choice index
        self._num_output_tokens: dict[int, int] = {}  # by choice index
        self._finish_reasons: list[str] = []
        self.span = tracing.tracer.start_span(
            self._operation,
            tracing.parent(caller.traceparent, caller.tracestate),
            trace.SpanKind.CONSUMER if caller.transport == "kafka" else trace.SpanKind.SERVER,
            {"gen_ai.operation.name": self._operation, "tailrace.door": caller.transport},
        )

    def on_accepted(self, call: Call) -> None:
        self._call = call
        self._model_name = call.model.names[0]
        self._request_id = call.response_options.request_id
        if not self.span.is_recording():
            return
        sampling = call.requests[0].sampling
        self.span.update_name(f"{self._operation} {self._model_name}")
        self.span.set_attributes(
            {
                "gen_ai.provider.name": "tailrace",
                "gen_ai.request.model": call.response_options.model_name,
                "gen_ai.request.max_tokens": sampling.max_tokens,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.top_p": sampling.top_p,
                "gen_ai.request.choice.count": call.n,
                "gen_ai.response.id": call.response_options.request_id,
                "gen_ai.usage.input_tokens": call.num_prompt_tokens,
            }
        )

    def on_delta(self, delta: Delta) -> None:
        if delta.index not in self._num_output_tokens:
            self._num_output_tokens[delta.index] = 0
            elapsed = self._elapsed()
            self._first_token_seconds[delta.index] = elapsed
            self._metrics.time_to_first_token.labels(self._model_name).observe(elapsed)
            if self._call and delta.index % self._call.n == 0:
                self._num_cached_tokens += delta.num_cached_tokens
        self._num_output_tokens[delta.index] += len(delta.token_ids)
        if delta.finish_reason and self._call:
            self._finish_reasons.append(delta.finish_reason)
            self._count_finished(self._call, delta)

    def on_end(self, error: RequestError | None) -> None:
        call = self._call
        num_unfinished = len(call.requests) - len(self._finish_reasons) if call else 0
        # A resumable call whose client left still succeeds if all of its choices finish.
        is_complete = call is not None and num_unfinished == 0
        status = error.status if error and not is_complete else HTTPStatus.OK.value
        num_output_tokens = sum(self._num_output_tokens.values())
        self._metrics.calls.labels(self._caller.transport, status).inc()
        if call and status == CLIENT_CLOSED_REQUEST:
            self._metrics.finished_sequences.labels(self._model_name, "abort").inc(num_unfinished)
        self.span.set_attribute("gen_ai.usage.output_tokens", num_output_tokens)
        self.span.set_attribute("gen_ai.response.finish_reasons", self._finish_reasons)
        tracing.finish(self.span, status)
        if self._logs:
            log_request(
                status,
                None if is_complete else error,
                request_id=self._request_id,
                door=self._caller.transport,
                route=self._caller.route,
                trace_id=tracing.trace_id(self.span),
                tenant=self._caller.tenant,
                key_name=self._caller.key_name,
                model=(self._asked_model or self._model_name)[:MAX_LOGGED_NAME] or None,
                prompt_tokens=call.num_prompt_tokens if call else 0,
                cached_tokens=self._num_cached_tokens,
                output_tokens=num_output_tokens,
                finish_reason=",".join(sorted(set(self._finish_reasons))) or None,
                seconds=round(self._elapsed(), 3),
            )

    def _count_finished(self, call: Call, delta: Delta) -> None:
        metrics = self._metrics
        model_name = self._model_name
        # As in vLLM, an embedding and a tool call both count as "stop".
        reason = "length" if delta.finish_reason == "length" and not delta.embedding else "stop"
        metrics.finished_sequences.labels(model_name, reason).inc()
        metrics.latency.labels(model_name).observe(self._elapsed())
        metrics.prompt_tokens.labels(model_name).observe(len(call.requests[delta.index].prompt))
        num_tokens = self._num_output_tokens[delta.index]
        metrics.generation_tokens.labels(model_name).observe(num_tokens)
        if num_tokens > 1:
            seconds = self._elapsed() - self._first_token_seconds[delta.index]
            metrics.time_per_output_token.labels(model_name).observe(seconds / (num_tokens - 1))

    def _elapsed(self) -> float:
        return time.monotonic() - self._arrival_time
