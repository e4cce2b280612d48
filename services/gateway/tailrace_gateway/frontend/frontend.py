"""The one way in, for every door."""

import asyncio
import contextlib
import hmac
import random
from collections.abc import Collection, Sequence

import structlog
from opentelemetry import trace
from prometheus_client import CollectorRegistry

from tailrace_gateway.frontend.call import Call, Caller
from tailrace_gateway.frontend.catalog import SHUTTING_DOWN, Catalog, Model
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.options import Options
from tailrace_gateway.frontend.input.prepare import Preparation
from tailrace_gateway.frontend.input.prompts import Source
from tailrace_gateway.frontend.limits.admission import Admission, Reservation
from tailrace_gateway.frontend.limits.checks import check_counts
from tailrace_gateway.frontend.metrics import GatewayMetrics, Observation
from tailrace_gateway.frontend.resume import (
    context_of,
    format_stream_id,
    parse_stream_id,
    rebuild_call,
)
from tailrace_gateway.frontend.stream import ReplayedStream, Stream, cancelled
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import (
    RequestError,
    UnavailableError,
    UnknownStreamError,
    internal_error,
)
from tailrace_shared.fleet import fingerprint_for
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import watch

log = structlog.get_logger()


class Frontend:
    def __init__(
        self,
        bus: GatewayBus,
        models: Sequence[Model],
        settings: FrontendSettings,
        lifetime: LifetimeSettings,
        registry: CollectorRegistry | None = None,
    ) -> None:
        self.catalog, self.limits = Catalog(bus, models), settings.limits
        self._bus, self._settings, self._lifetime = bus, settings, lifetime
        self._seeds = random.Random(settings.seed)
        self._admission = Admission(self.catalog, self.limits)
        self._reservations: dict[Stream, Reservation] = {}
        self._metrics = GatewayMetrics(registry := registry or CollectorRegistry())
        watch(
            registry, "tailrace:open_streams", "Calls in this gateway.", lambda: len(self.streams)
        )

    @property
    def streams(self) -> Collection[Stream]:
        return self._reservations.keys()

    async def open(self, source: Source, options: Options, caller: Caller) -> Stream:
        """Returns once the call is accepted. Until then a door can still refuse it cleanly."""
        operation = "chat" if isinstance(source, Chat) else "text_completion"
        operation = "embeddings" if options.embeds else operation
        seen = Observation(self._metrics, caller, operation, logs=self._settings.log_requests)
        try:
            call, reservation = await self._prepare(source, options, caller)
        except RequestError as error:
            seen.end(error)
            raise
        except Exception as error:
            log.exception("a request could not be prepared")
            seen.end(failure := internal_error())
            raise failure from error
        return await self._start(call, reservation, seen)

    async def resume(self, stream_id: str, caller: Caller) -> Stream:
        """A resumable call's deltas from the first, whichever gateway began it."""
        if self.catalog.draining:
            raise UnavailableError(SHUTTING_DOWN)
        call = await self._find_call(stream_id, caller)
        reservation = await self._admission.reserve(call.model, caller, len(call.requests))
        stream = ReplayedStream(self._bus, call, self._forget)
        stream.id = stream_id
        self._reservations[stream] = reservation
        return stream

    async def cancel(self, stream_id: str, caller: Caller) -> None:
        for request in (await self._find_call(stream_id, caller)).requests:
            self._bus.cancel(request, "the client cancelled it")

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and fail those that do not."""
        self.catalog.draining = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while any(s.has_reader for s in self.streams):  # noqa: ASYNC110 - once, at exit
                        await asyncio.sleep(0.02)
        finally:
            for stream in list(self.streams):
                stream.leave(UnavailableError(SHUTTING_DOWN))

    async def _prepare(
        self, source: Source, options: Options, caller: Caller
    ) -> tuple[Call, Reservation]:
        """Room is reserved first, so a call that has none costs no tokenizing."""
        model, adapter = self.catalog.find(options.model)
        prompts = 1 if isinstance(source, Chat) else len(source)
        check_counts(options, prompts, self.limits)
        reservation = await self._admission.reserve(model, caller, prompts * options.n)
        try:
            return await self._make_call(model, adapter, source, options, caller), reservation
        except BaseException:
            self._admission.release(reservation)
            raise

    async def _make_call(
        self, model: Model, adapter: str, source: Source, options: Options, caller: Caller
    ) -> Call:
        timeout = self._lifetime.max_request_time
        if caller.seconds_left is not None and not options.resumable:
            timeout = min(timeout, caller.seconds_left)
        card = self.catalog.card(model, adapter, can_wait=caller.is_job)
        context = self.catalog.usual_context(model, adapter)
        preparation = Preparation(model, adapter, card, source, options, caller, context)
        call = await preparation.call(self.limits, self._seeds, timeout)
        if "generation_config" in self.catalog.differences(model):
            # The call has this card's defaults and stop tokens, so it needs its weights too.
            for request in call.requests:
                request.fingerprint = fingerprint_for(request, card)
        if options.resumable:
            call.requests[0].context = context_of(call)
        return call

    async def _start(self, call: Call, reservation: Reservation, seen: Observation) -> Stream:
        def on_end(stream: Stream) -> None:
            self._forget(stream)
            seen.end(stream.error)

        seen.accepted(call)
        stream = Stream(self._bus, call, on_end)
        stream.on_delta = seen.delta
        self._reservations[stream] = reservation
        parent = trace.set_span_in_context(seen.span)
        sending = tracing.tracer.start_span("send requests", parent, trace.SpanKind.PRODUCER)
        if traceparent := tracing.traceparent(sending):
            for request in call.requests:
                request.traceparent = traceparent
        try:
            position = await self._bus.submit(call.model.key, call.requests, stream.receive)
            sending.set_attributes(tracing.messaging("send", position.topic, position.partition))
        except BaseException as error:
            stream.close(error if isinstance(error, RequestError) else cancelled())
            raise
        finally:
            sending.end()
        if call.resumable:
            stream.id = format_stream_id(position, call.requests[0])
        return stream

    def _forget(self, stream: Stream) -> None:
        if reservation := self._reservations.pop(stream, None):
            self._admission.release(reservation)

    async def _find_call(self, stream_id: str, caller: Caller) -> Call:
        parts = parse_stream_id(stream_id)
        first = await self._bus.lookup(parts.position)
        # Positions are easy to guess. The request's random id is what proves ownership.
        if not hmac.compare_digest(first.id, parts.request_id) or first.tenant != caller.tenant:
            raise UnknownStreamError
        return rebuild_call(first, self.catalog.models)
