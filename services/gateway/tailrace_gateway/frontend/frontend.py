"""The one way in to the engines, for every API."""

import asyncio
import contextlib
import hmac
import random
from collections.abc import Collection, Sequence
from dataclasses import replace

import structlog
from opentelemetry import trace
from prometheus_client import CollectorRegistry

from tailrace_gateway.frontend.call import Call
from tailrace_gateway.frontend.catalog import SHUTTING_DOWN, Catalog, Model
from tailrace_gateway.frontend.continuation import LiveStream
from tailrace_gateway.frontend.input.prepare import CallBuilder
from tailrace_gateway.frontend.limits.admission import Admission, Reservation
from tailrace_gateway.frontend.limits.checks import check_counts, check_requests_size
from tailrace_gateway.frontend.metrics import CallObserver, GatewayMetrics
from tailrace_gateway.frontend.replay import ReplayedStream
from tailrace_gateway.frontend.request import Caller, FrontendRequest
from tailrace_gateway.frontend.resume import (
    encode_context,
    format_stream_id,
    parse_stream_id,
    rebuild_call,
)
from tailrace_gateway.frontend.stream import Stream, cancelled
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.errors import (
    RequestError,
    UnavailableError,
    UnknownStreamError,
    internal_error,
)
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.telemetry import tracing
from tailrace_shared.telemetry.metrics import watch

log = structlog.get_logger()

DRAIN_POLL_SECONDS = 0.02


class Frontend:
    """Takes a FrontendRequest and gives back a Stream of deltas. It knows no wire format."""

    def __init__(
        self,
        bus: GatewayBus,
        models: Sequence[Model],
        settings: FrontendSettings,
        lifetime: LifetimeSettings,
        registry: CollectorRegistry | None = None,
    ) -> None:
        self.catalog = Catalog(bus, models)
        self.limits = settings.limits
        self._bus = bus
        self.settings = settings
        self._lifetime = lifetime
        self._seeds = random.Random(settings.seed)
        self._admission = Admission(self.catalog, self.limits)
        self._reservations: dict[Stream, Reservation] = {}
        registry = registry or CollectorRegistry()
        self._metrics = GatewayMetrics(registry)
        watch(
            registry,
            "tailrace:open_streams",
            "Calls that are open in this gateway.",
            lambda: len(self.streams),
        )

    @property
    def streams(self) -> Collection[Stream]:
        return self._reservations.keys()

    async def open(self, request: FrontendRequest, caller: Caller) -> Stream:
        """Check a request and send it to the bus, or raise RequestError.

        It returns once the bus has accepted the call. An API sends nothing before that, so it
        can report any refusal with a proper status.
        """
        observer = CallObserver(self._metrics, request, caller, logs=self.settings.log_requests)
        try:
            call, reservation = await self._prepare(request, caller)
        except RequestError as error:
            observer.on_end(error)
            raise
        except Exception as error:
            log.exception("a request could not be prepared")
            failure = internal_error()
            observer.on_end(failure)
            raise failure from error
        return await self._submit(call, reservation, observer)

    async def check(self, request: FrontendRequest, caller: Caller) -> None:
        """Raise the RequestError with which `open` would refuse the request, and send nothing."""
        _, reservation = await self._prepare(request, caller)
        self._admission.release(reservation)

    async def resume(self, stream_id: str, caller: Caller) -> Stream:
        """Read a resumable call again from its first delta, whichever gateway began it."""
        if self.catalog.draining:
            raise UnavailableError(SHUTTING_DOWN)
        call = await self._find_call(stream_id, caller)
        reservation = await self._admission.reserve(call.model, caller, len(call.requests))
        stream = ReplayedStream(self._bus, call, on_end=self._forget)
        self._reservations[stream] = reservation
        return stream

    async def cancel(self, stream_id: str, caller: Caller) -> None:
        """Cancel a resumable call, whichever gateway began it."""
        call = await self._find_call(stream_id, caller)
        for request in call.requests:
            self._bus.cancel(request, "the client cancelled it")

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and fail those that do not."""
        self.catalog.draining = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    # Polling is good enough, since this runs once, at exit.
                    while any(stream.has_reader for stream in self.streams):  # noqa: ASYNC110
                        await asyncio.sleep(DRAIN_POLL_SECONDS)
        finally:
            for stream in list(self.streams):
                stream.leave(UnavailableError(SHUTTING_DOWN))

    async def _prepare(self, request: FrontendRequest, caller: Caller) -> tuple[Call, Reservation]:
        """Reserve room in the queue first, so that nothing is tokenized for a call with none."""
        model, adapter = self.catalog.find(request.options.model)
        check_counts(request, self.limits)
        num_sequences = request.num_prompts * request.options.n
        reservation = await self._admission.reserve(model, caller, num_sequences)
        try:
            builder = CallBuilder(
                request,
                caller,
                catalog=self.catalog,
                model=model,
                adapter=adapter,
                limits=self.limits,
            )
            timeout = self._timeout(request, caller)
            call = await builder.build(seeds=self._seeds, timeout_seconds=timeout)
            if call.resumable or request.is_stored:
                call.requests[0].context = encode_context(call)
                check_requests_size(len(call.requests[0].context), self.limits)
        except BaseException:
            self._admission.release(reservation)
            raise
        return call, reservation

    def _timeout(self, request: FrontendRequest, caller: Caller) -> float:
        """A resumable call outlives its connection, so the connection's deadline does not apply."""
        if caller.seconds_left is None or request.options.resumable:
            return self._lifetime.max_request_time
        return min(self._lifetime.max_request_time, caller.seconds_left)

    async def _submit(self, call: Call, reservation: Reservation, observer: CallObserver) -> Stream:
        def on_end(stream: Stream) -> None:
            self._forget(stream)
            observer.on_end(stream.error)

        observer.on_accepted(call)
        stream = LiveStream(self._bus, call, on_end=on_end)
        stream.listeners.append(observer.on_delta)
        self._reservations[stream] = reservation
        parent = trace.set_span_in_context(observer.span)
        span = tracing.tracer.start_span("send requests", parent, trace.SpanKind.PRODUCER)
        traceparent = tracing.traceparent(span)
        if traceparent:
            for request in call.requests:
                request.traceparent = traceparent
        try:
            position = await self._bus.submit(call.model.key, call.requests, stream.receive)
            span.set_attributes(tracing.messaging("send", position.topic, position.partition))
        except BaseException as error:
            stream.close(error if isinstance(error, RequestError) else cancelled())
            raise
        finally:
            span.end()
        if call.requests[0].context:
            stream.call = replace(call, stream_id=format_stream_id(position, call.requests[0]))
        return stream

    def _forget(self, stream: Stream) -> None:
        reservation = self._reservations.pop(stream, None)
        if reservation:
            self._admission.release(reservation)

    async def _find_call(self, stream_id: str, caller: Caller) -> Call:
        parsed = parse_stream_id(stream_id)
        first = await self._bus.lookup(parsed.position)
        # Positions are easy to guess. The request's random id is what proves ownership.
        if not hmac.compare_digest(first.id, parsed.request_id) or first.tenant != caller.tenant:
            raise UnknownStreamError
        return replace(rebuild_call(first, self.catalog.models), stream_id=stream_id)
