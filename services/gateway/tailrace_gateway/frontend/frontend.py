"""The one way in, for every door."""

import asyncio
import contextlib
import hmac
import random
from collections.abc import Sequence
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call, Model, build_call
from tailrace_gateway.frontend.options import Chat, Options, Prompt
from tailrace_gateway.frontend.resume import (
    context_of,
    format_stream_id,
    parse_stream_id,
    rebuild_call,
)
from tailrace_gateway.frontend.stream import ReplayedStream, Stream
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, UnavailableError, UnknownStreamError
from tailrace_shared.settings import LifetimeSettings
from tailrace_shared.v1.events_pb2 import EngineStatus, ModelCard

SHUTTING_DOWN = "the server is shutting down"


def load_model(checkpoint: Checkpoint, settings: FrontendSettings) -> Model:
    return Model(checkpoint.key(), checkpoint.names, Tokenizer(checkpoint, settings.chat_template))


class Frontend:
    def __init__(
        self,
        bus: GatewayBus,
        models: Sequence[Model],
        settings: FrontendSettings,
        lifetime: LifetimeSettings,
    ) -> None:
        self.models = models
        self.streams: set[Stream] = set()
        self._bus, self._lifetime = bus, lifetime
        self._seeds = random.Random(settings.seed)
        self._draining = False

    def find_model(self, name: str | None) -> Model:
        if not name and len(self.models) == 1:
            return self.models[0]
        for model in self.models:
            if name in model.names:
                return model
        known = ", ".join(name for model in self.models for name in model.names)
        if not name:
            raise RequestError(f"model must be one of: {known}", "model")
        raise RequestError(
            f"the model {name!r} does not exist; this server has: {known}",
            "model",
            HTTPStatus.NOT_FOUND,
        )

    def engines(self, model: Model) -> Sequence[EngineStatus]:
        """Raises UnavailableError, with the cause, if the model cannot be served now."""
        if self._draining:
            raise UnavailableError(SHUTTING_DOWN)
        return self._bus.engines(model.key)

    def card(self, model: Model) -> ModelCard:
        """The strictest limits, since any of the engines may end up with a request."""
        return min((e.card for e in self.engines(model)), key=lambda card: card.max_model_len)

    def max_model_len(self, model: Model) -> int | None:
        try:
            return self.card(model).max_model_len
        except UnavailableError:
            return None

    async def prepare(
        self,
        source: Chat | Sequence[Prompt],
        options: Options,
        *,
        is_job: bool = False,
        seconds_left: float | None = None,
    ) -> Call:
        """Check everything that can be checked, so that a door can still refuse cleanly."""
        model = self.find_model(options.model)
        card = self.card(model)
        is_chat = isinstance(source, Chat)
        prompts = [model.tokenizer.render(source)] if isinstance(source, Chat) else source
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        # A template writes its own special tokens.
        special = not is_chat if options.add_special_tokens is None else options.add_special_tokens
        encoded = iter(await model.tokenizer.encode(texts, add_special_tokens=special))
        ids = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
        timeout = self._lifetime.max_request_time
        if seconds_left is not None and not options.resumable:
            timeout = min(timeout, seconds_left)
        call = build_call(
            model,
            card,
            ids,
            options,
            is_chat=is_chat,
            is_job=is_job,
            seeds=self._seeds,
            timeout=timeout,
        )
        if options.resumable:
            call.requests[0].context = context_of(call)
        return call

    async def start(self, call: Call) -> Stream:
        stream = Stream(self._bus, call, self.streams.discard)
        self.streams.add(stream)
        try:
            position = await self._bus.submit(call.model.key, call.requests, stream.receive)
        except BaseException:
            stream.close()
            raise
        if call.resumable:
            stream.id = format_stream_id(position, call.requests[0])
        return stream

    async def resume(self, stream_id: str) -> Stream:
        """A resumable call's deltas from the first, whichever gateway began it."""
        if self._draining:
            raise UnavailableError(SHUTTING_DOWN)
        stream = ReplayedStream(self._bus, await self._find_call(stream_id), self.streams.discard)
        stream.id = stream_id
        self.streams.add(stream)
        return stream

    async def cancel(self, stream_id: str) -> None:
        for request in (await self._find_call(stream_id)).requests:
            self._bus.cancel(request, "the client cancelled it")

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and fail those that do not."""
        self._draining = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while any(s.has_reader for s in self.streams):  # noqa: ASYNC110 - once, at exit
                        await asyncio.sleep(0.02)
        finally:
            for stream in list(self.streams):
                stream.leave(UnavailableError(SHUTTING_DOWN))

    async def _find_call(self, stream_id: str) -> Call:
        parts = parse_stream_id(stream_id)
        first = await self._bus.lookup(parts.position)
        # Positions are easy to guess. The request's random id is what proves ownership.
        if not hmac.compare_digest(first.id, parts.request_id):
            raise UnknownStreamError
        return rebuild_call(first, self.models)
