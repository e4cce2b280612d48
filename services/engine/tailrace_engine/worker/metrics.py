"""The engine's metrics, and each request's spans."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter, Histogram

from tailrace_engine.messages import CoreOutput
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import SECONDS, watch
from tailrace_shared.v1.events_pb2 import Load, Request


@dataclass(slots=True)
class Timeline:
    """Times are Unix times, because the queue begins at the gateway. 0 means not yet."""

    arrived: float = field(default_factory=time.time)
    started: float = 0
    first_token: float = 0
    last_token: float = 0
    num_inherited_tokens: int = 0  # output that the request arrived with
    num_cached_tokens: int = 0


class Phase(NamedTuple):
    name: str
    start: float
    end: float


class EngineMetrics:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def counter(name: str, about: str) -> Counter:
            return Counter(name, about, ["model_name"], registry=registry).labels(model)

        def histogram(name: str, about: str) -> Histogram:
            family = Histogram(name, about, ["model_name"], registry=registry, buckets=SECONDS)
            return family.labels(model)

        self._registry = registry
        self._model = model
        self.generated = counter("vllm:generation_tokens", "Output tokens.")
        self.preemptions = counter("vllm:num_preemptions", "Times that a request was preempted.")
        self.failovers = counter("tailrace:failovers", "Requests taken over from another engine.")
        self.restarts = counter("tailrace:core_restarts", "Restarts of a core that died or hung.")
        self._prompt = counter("vllm:prompt_tokens", "Prompt tokens, including cached ones.")
        self._queries = counter("vllm:prefix_cache_queries", "Tokens sought in the prefix cache.")
        self._hits = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._inter_token = histogram(
            "vllm:inter_token_latency_seconds", "Time between two outputs of a request."
        )
        self._phases = {
            "queue": histogram(
                "vllm:request_queue_time_seconds",
                "Time until a request is first scheduled, including its time in Kafka.",
            ),
            "prefill": histogram(
                "vllm:request_prefill_time_seconds",
                "Time from a request's first step to its first token.",
            ),
            "decode": histogram(
                "vllm:request_decode_time_seconds", "Time from a request's first token to its end."
            ),
        }

    def watch_load(self, load: Callable[[], Load], backlog: Callable[[], int]) -> None:
        def gauge(name: str, about: str, read: Callable[[], float]) -> None:
            watch(self._registry, name, about, read, model_name=self._model)

        gauge("vllm:num_requests_running", "Requests in the batch.", lambda: load().running)
        gauge(
            "vllm:num_requests_waiting",
            "Requests that wait in this engine or in its Kafka partitions.",
            lambda: load().waiting + backlog(),
        )
        gauge(
            "vllm:kv_cache_usage_perc",
            "Share of the KV pool in use, from 0 to 1.",
            lambda: load().kv_cache_usage,
        )

    def on_output(
        self, request: Request, timeline: Timeline, output: CoreOutput, now: float
    ) -> None:
        if timeline.first_token:
            self._inter_token.observe(now - timeline.last_token)
        else:
            timeline.first_token = now
            timeline.num_cached_tokens = output.num_cached_tokens
            if not timeline.num_inherited_tokens:  # or else another engine has counted them
                self._prompt.inc(len(request.prompt))
                self._queries.inc(len(request.prompt))
                self._hits.inc(output.num_cached_tokens)
        timeline.last_token = now

    def on_end(self, request: Request, timeline: Timeline, num_tokens: int, status: int) -> None:
        phases = phases_of(request, timeline)
        for phase in phases:
            self._phases[phase.name].observe(max(0, phase.end - phase.start))
        if not request.traceparent:
            return
        attributes: dict[str, str | int] = {
            "gen_ai.request.model": request.adapter or self._model,
            "gen_ai.usage.input_tokens": len(request.prompt),
            "gen_ai.usage.output_tokens": num_tokens,
            "gen_ai.usage.cache_read.input_tokens": timeline.num_cached_tokens,
            "messaging.operation.type": "process",
            "messaging.message.id": request.id[:8].hex(),  # the whole id would let a reader resume
            "tailrace.inherited_tokens": timeline.num_inherited_tokens,
        }
        span = tracing.tracer.start_span(
            "process request",
            tracing.parent(request.traceparent),
            trace.SpanKind.CONSUMER,
            attributes,
            start_time=nanoseconds(phases[0].start),
        )
        inside = trace.set_span_in_context(span)
        for phase in phases:
            child = tracing.tracer.start_span(
                phase.name, inside, start_time=nanoseconds(phase.start)
            )
            child.end(nanoseconds(phase.end))
        tracing.finish(span, status)


def phases_of(request: Request, timeline: Timeline) -> list[Phase]:
    """Return the phases that an ending request has reached. The last of them ends now."""
    queued = timeline.arrived
    # A request that was taken over did not spend the time since its creation in a queue.
    if request.created_ms and not timeline.num_inherited_tokens:
        queued = min(queued, request.created_ms / 1000)
    starts = [each for each in (queued, timeline.started, timeline.first_token) if each]
    ends = [*starts[1:], time.time()]
    return list(map(Phase, ("queue", "prefill", "decode"), starts, ends))


def nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
