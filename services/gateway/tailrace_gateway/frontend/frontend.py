"""The one way in, for every door."""

import asyncio
import contextlib
import random
from collections.abc import Sequence
from http import HTTPStatus

from tailrace_gateway.frontend.call import Call, Model, build_call
from tailrace_gateway.frontend.options import Chat, Options, Prompt
from tailrace_gateway.frontend.stream import Stream
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.v1.events_pb2 import EngineStatus, ModelCard

SHUTTING_DOWN = "the server is shutting down"


def load_model(checkpoint: Checkpoint, settings: FrontendSettings) -> Model:
    return Model(checkpoint.key(), checkpoint.names, Tokenizer(checkpoint, settings.chat_template))


class Frontend:
    def __init__(
        self, bus: GatewayBus, models: Sequence[Model], settings: FrontendSettings
    ) -> None:
        self.models = models
        self.streams: set[Stream] = set()
        self._bus, self._settings = bus, settings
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

    async def prepare(self, source: Chat | Sequence[Prompt], options: Options) -> Call:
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
        timeout = self._settings.max_request_time
        return build_call(
            model, card, ids, options, is_chat=is_chat, seeds=self._seeds, timeout=timeout
        )

    async def start(self, call: Call) -> Stream:
        stream = Stream(self._bus, call, self.streams.discard)
        self.streams.add(stream)
        try:
            await self._bus.submit(call.model.key, call.requests, stream.receive)
        except BaseException:
            stream.close()
            raise
        return stream

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, give open ones `seconds` to finish, and fail those that do not."""
        self._draining = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self.streams:  # noqa: ASYNC110 - once, at exit
                        await asyncio.sleep(0.02)
        finally:
            for stream in list(self.streams):
                stream.close(UnavailableError(SHUTTING_DOWN))
