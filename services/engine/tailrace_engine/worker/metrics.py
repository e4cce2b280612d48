"""The engine's metrics, and each request's spans."""

import time
from dataclasses import dataclass, field

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter, Histogram

from tailrace_engine.messages import CoreOutput
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import SECONDS
from tailrace_shared.v1.events_pb2 import Request


@dataclass(slots=True)
class Timeline:
    """In Unix time, since the queue begins at the gateway."""

    arrived: float = field(default_factory=time.time)
    started: float = 0
    first_token: float = 0
    last_token: float = 0
    inherited: int = 0  # tokens that came with it
    cached: int = 0


class EngineObserver:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def counter(name: str, about: str) -> Counter:
            return Counter(name, about, ["model_name"], registry=registry).labels(model)

        def histogram(name: str, about: str) -> Histogram:
            made = Histogram(name, about, ["model_name"], registry=registry, buckets=SECONDS)
            return made.labels(model)

        self._model = model
        self.generated = counter("vllm:generation_tokens", "Tokens drawn.")
        self.preemptions = counter("vllm:num_preemptions", "Requests that lost their seat.")
        self.failovers = counter("tailrace:failovers", "Requests taken over from another engine.")
        self.restarts = counter("tailrace:core_restarts", "Cores that died or hung.")
        self._prompt = counter("vllm:prompt_tokens", "Prompt tokens, cached ones too.")
        self._queries = counter("vllm:prefix_cache_queries", "Tokens looked up.")
        self._hits = counter("vllm:prefix_cache_hits", "Tokens found.")
        self._gap = histogram("vllm:inter_token_latency_seconds", "Between a request's steps.")
        self._phases = {
            "queue": histogram("vllm:request_queue_time_seconds", "Kafka's part included."),
            "prefill": histogram("vllm:request_prefill_time_seconds", "Up to the first token."),
            "decode": histogram("vllm:request_decode_time_seconds", "From the first token."),
        }

    def output(self, request: Request, times: Timeline, output: CoreOutput, now: float) -> None:
        if times.first_token:
            self._gap.observe(now - times.last_token)
        else:
            times.first_token, times.cached = now, output.num_cached_tokens
            if not times.inherited:
                self._prompt.inc(len(request.prompt))
                self._queries.inc(len(request.prompt))
                self._hits.inc(output.num_cached_tokens)
        times.last_token = now

    def end(self, request: Request, times: Timeline, tokens: int, status: int) -> None:
        is_own = times.inherited or not request.created_ms
        created = times.arrived if is_own else min(times.arrived, request.created_ms / 1000)
        marks = [mark for mark in (created, times.started, times.first_token) if mark] + [
            time.time()
        ]
        phases = list(zip(self._phases, marks, marks[1:], strict=False))
        for name, start, end in phases:
            self._phases[name].observe(max(0, end - start))
        if not request.traceparent:
            return
        attributes: dict[str, str | int] = {
            "gen_ai.request.model": request.adapter or self._model,
            "gen_ai.usage.input_tokens": len(request.prompt),
            "gen_ai.usage.output_tokens": tokens,
            "gen_ai.usage.cache_read.input_tokens": times.cached,
            "messaging.operation.type": "process",
            "messaging.message.id": request.id[:8].hex(),  # all of it would let a reader resume
            "tailrace.inherited_tokens": times.inherited,
        }
        parent, kind = tracing.parent(request.traceparent), trace.SpanKind.CONSUMER
        span = tracing.tracer.start_span(
            "process request", parent, kind, attributes, start_time=ns(created)
        )
        for name, start, end in phases:
            inside = trace.set_span_in_context(span)
            tracing.tracer.start_span(name, inside, start_time=ns(start)).end(ns(end))
        tracing.finish(span, status)


def ns(seconds: float) -> int:
    return int(seconds * 1e9)
