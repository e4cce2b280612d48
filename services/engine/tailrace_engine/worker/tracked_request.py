"""A request as the worker holds it, with all that a new core would need to go on with it."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tailrace_engine.messages import AddRequest, CoreOutput, Image, Pooling, Sampling
from tailrace_engine.worker.adapters import LoadedAdapter
from tailrace_engine.worker.metrics import Timeline
from tailrace_shared.errors import RequestError
from tailrace_shared.events import History, error_event
from tailrace_shared.v1.events_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Event,
    Request,
    SamplingParams,
)

FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}
MAX_PROMPT_LOGPROBS_PER_EVENT = 1024

# The fields that are neither a plain value nor a tuple of them in `Sampling`.
CONVERTERS: dict[str, Callable[[Any], object]] = {
    "logit_bias": dict,
    "stop_token_ids": frozenset,
    "bad_words": lambda words: tuple(tuple(word.ids) for word in words),
}


def sampling_from_proto(proto: SamplingParams, adapter: int = 0) -> Sampling:
    """Copy every field by its name. One that `Sampling` lacks is an error."""
    values: dict[str, Any] = {}
    for field in proto.DESCRIPTOR.fields:
        name: Any = field.name
        value = getattr(proto, name)
        if field.has_presence and not proto.HasField(name):
            value = None
        elif name in CONVERTERS:
            value = CONVERTERS[name](value)
        elif field.is_repeated:
            value = tuple(value)
        values[name] = value
    return Sampling(**values, adapter=adapter)


def images_of(request: Request) -> list[Image]:
    return [
        Image(
            image.data,
            resizes=[(size.width, size.height) for size in image.resizes],
            digest=image.digest,
            spans=[range(span.start, span.start + span.length) for span in image.spans],
            columns=image.columns,
        )
        for image in request.images
    ]


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: Request
    expiry: asyncio.TimerHandle
    history: History
    timeline: Timeline
    adapter: LoadedAdapter | None = None
    # It gets a new one each time that it enters the core, so that stale output is recognised.
    core_id: int | None = None

    def to_command(
        self, *, use_priority: bool, cache_generation: str, is_stored: bool
    ) -> AddRequest:
        """Requests share cached blocks only within one `cache_generation`.

        If blocks are stored, other engines see them, and those number their adapters differently.
        """
        assert self.core_id is not None
        request = self.request
        pooling = request.pooling
        adapter = self.adapter.number if self.adapter else 0
        weights = self.adapter.fingerprint if self.adapter and is_stored else adapter
        return AddRequest(
            self.core_id,
            list(request.prompt),
            sampling_from_proto(request.sampling, adapter),
            generated=list(self.history.tokens),
            priority=request.priority if use_priority else 0,
            namespace=repr((request.tenant, weights, request.cache_salt, cache_generation)),
            resumed=bool(self.history.tokens or self.history.deaths),
            tenant=request.tenant,
            is_job=request.is_job,
            pooling=Pooling(
                list(pooling.token_type_ids), pooling.dimensions, pooling.skips_activation
            ),
            images=images_of(request),
        )

    def record(self, output: CoreOutput) -> Iterator[Event]:
        """Add an output's tokens to the history, and yield the events that announce it."""
        if output.error:
            yield error_event(self.request.id, RequestError(output.error))
        if output.prompt_logprobs:
            yield from self._prompt_logprob_events(output)
        if not (output.tokens or output.finish_reason):
            return
        start = len(self.history.tokens)
        event = Event(request_id=self.request.id, start=start)
        event.tokens.ids.extend(output.tokens)
        for logprobs in output.logprobs:
            event.tokens.scores.add(**logprobs._asdict())
        if start == 0:
            event.tokens.num_cached_tokens = output.num_cached_tokens
            event.tokens.queue_seconds = self.timeline.queue_seconds
        if output.embedding:
            event.embedding.values.extend(output.embedding)
        if output.finish_reason:
            event.finish = FINISH_REASONS[output.finish_reason]
        self.history.extend(output.tokens)
        yield event

    def _prompt_logprob_events(self, output: CoreOutput) -> Iterator[Event]:
        for first in range(0, len(output.prompt_logprobs), MAX_PROMPT_LOGPROBS_PER_EVENT):
            event = Event(request_id=self.request.id)
            event.prompt_scores.start = output.prompt_logprobs_start + first
            for logprobs in output.prompt_logprobs[first : first + MAX_PROMPT_LOGPROBS_PER_EVENT]:
                event.prompt_scores.scores.add(**logprobs._asdict())
            yield event
