"""The engine's metrics, and each request's spans."""

import collections
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter, Histogram

from tailrace_engine.messages import CoreOutput, EngineInfo
from tailrace_engine.settings import EngineSettings
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import SECONDS, CallbackMetric, watch
from tailrace_shared.v1.events_pb2 import Load, ModelCard, Request


@dataclass(slots=True)
class Timeline:
    """Times are Unix times, because the queue begins at the gateway. 0 means not yet."""

    arrived: float = field(default_factory=time.time)
    started: float = 0
    first_token: float = 0
    last_token: float = 0
    num_inherited_tokens: int = 0  # output that the request arrived with
    num_cached_tokens: int = 0

    @property
    def queue_seconds(self) -> float:
        return max(0, self.started - self.arrived)


@dataclass
class Totals:
    """Counts since the engine started, under the names that they have in its `Load`."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    failovers: int = 0
    core_restarts: int = 0


# For each counter, its field of Totals and its description.
COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens, including cached ones."),
    "vllm:generation_tokens": ("generated_tokens", "Output tokens."),
    "vllm:prefix_cache_queries": ("prompt_tokens", "Tokens sought in the prefix cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
    # production-stack's router reads these older names.
    "vllm:gpu_prefix_cache_queries": ("prompt_tokens", "The same as prefix_cache_queries."),
    "vllm:gpu_prefix_cache_hits": ("cached_tokens", "The same as prefix_cache_hits."),
    "tailrace:failovers": ("failovers", "Requests taken over from another engine."),
    "tailrace:core_restarts": ("core_restarts", "Restarts of a core that died or hung."),
}

# For each count that a core reports, its counter's name and description.
CORE_COUNTERS = {
    "drafts": ("vllm:spec_decode_num_drafts", "Drafts that the model verified."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Tokens in those drafts."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were right."),
    "encoded_images": ("tailrace:encoded_images", "Images that went through the vision tower."),
    "store_queried_tokens": (
        "vllm:external_prefix_cache_queries",
        "Tokens that the KV pool lacked, and that were sought in the KV store.",
    ),
    "store_hit_tokens": ("vllm:external_prefix_cache_hits", "Tokens loaded from the KV store."),
    "store_timeouts": (
        "tailrace:kv_store_timeouts",
        "Loads that were given up because computing was quicker.",
    ),
    "store_written_bytes": ("tailrace:kv_store_written_bytes", "Bytes written to --kv-store."),
    "store_dropped_entries": (
        "tailrace:kv_store_dropped_entries",
        "Entries that were not written because the disk had fallen behind.",
    ),
    "store_errors": (
        "tailrace:kv_store_errors",
        "Entries that were damaged, or could not be read or written.",
    ),
}


class Phase(NamedTuple):
    name: str
    start: float
    end: float


class EngineMetrics:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def histogram(name: str, about: str) -> Histogram:
            family = Histogram(name, about, ["model_name"], registry=registry, buckets=SECONDS)
            return family.labels(model)

        self._registry = registry
        self._model = model
        self.totals = Totals()
        for name, (total, about) in COUNTERS.items():
            read = partial(getattr, self.totals, total)
            watch(registry, f"{name}_total", about, read, model_name=model)
        self.core_counts = collections.Counter[str]()
        for count, (name, about) in CORE_COUNTERS.items():
            read = partial(self.core_counts.__getitem__, count)
            watch(registry, f"{name}_total", about, read, model_name=model)
        self.preemptions = Counter(
            "vllm:num_preemptions",
            "Times that a request was preempted.",
            ["model_name"],
            registry=registry,
        ).labels(model)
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

    def watch_load(self, load: Callable[[], Load]) -> None:
        def gauge(name: str, about: str, read: Callable[[], float]) -> None:
            watch(self._registry, name, about, read, model_name=self._model)

        gauge("vllm:num_requests_running", "Requests in the batch.", lambda: load().running)
        gauge(
            "vllm:num_requests_waiting",
            "Requests that wait in this engine or in its Kafka partitions.",
            lambda: load().waiting + load().backlog,
        )
        gauge(
            "vllm:kv_cache_usage_perc",
            "Share of the KV pool in use, from 0 to 1.",
            lambda: load().kv_cache_usage,
        )
        # production-stack's router reads these older names.
        gauge(
            "vllm:gpu_cache_usage_perc",
            "The same as kv_cache_usage_perc.",
            lambda: load().kv_cache_usage,
        )
        gauge(
            "vllm:gpu_prefix_cache_hit_rate",
            "Share of all prompt tokens that were found in the prefix cache.",
            lambda: self.totals.cached_tokens / max(1, self.totals.prompt_tokens),
        )

    def describe_cache(self, info: EngineInfo, settings: EngineSettings) -> None:
        watch(
            self._registry,
            "vllm:cache_config_info",
            "The KV pool's size and settings, as labels.",
            lambda: 1,
            model_name=self._model,
            block_size=str(settings.block_size),
            num_gpu_blocks=str(info.num_blocks),
            cache_dtype=settings.kv_cache_dtype,
            enable_prefix_caching=str(settings.enable_prefix_caching),
            gpu_memory_utilization=str(settings.gpu_memory_utilization),
        )

    def watch_adapters(
        self, card: ModelCard, open_requests: Callable[[], Iterable[tuple[Request, Timeline]]]
    ) -> None:
        def labels() -> dict[str, str]:
            running: set[str] = set()
            waiting: set[str] = set()
            for request, timeline in open_requests():
                if request.adapter:
                    (running if timeline.started else waiting).add(request.adapter)
            return {
                "model_name": self._model,
                "max_lora": str(max(1, len(card.adapters))),  # all can be in one batch
                "running_lora_adapters": ",".join(sorted(running)),
                "waiting_lora_adapters": ",".join(sorted(waiting)),
            }

        about = "The adapters that requests use, as labels. Its value is the Unix time."
        self._registry.register(CallbackMetric("vllm:lora_requests_info", about, time.time, labels))

    def on_output(
        self, request: Request, timeline: Timeline, output: CoreOutput, now: float
    ) -> None:
        if timeline.first_token:
            self._inter_token.observe(now - timeline.last_token)
        else:
            timeline.first_token = now
            timeline.num_cached_tokens = output.num_cached_tokens
            if not timeline.num_inherited_tokens:  # or else another engine has counted them
                self.totals.prompt_tokens += len(request.prompt)
                self.totals.cached_tokens += output.num_cached_tokens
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
