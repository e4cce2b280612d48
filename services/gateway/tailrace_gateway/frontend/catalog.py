"""The models that a gateway fronts, and what their engines say of them."""

import asyncio
import contextlib
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

import structlog

from tailrace_gateway.frontend.output.parsers.tool_calls import SIGNS_IN_TEMPLATES
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.fleet import differences
from tailrace_shared.v1.events_pb2 import EngineStatus, ModelCard

log = structlog.get_logger()

SHUTTING_DOWN = "the server is shutting down"
LOOK_SECONDS = 0.5
MEMORY_SECONDS = 900  # for which an engine that is gone is expected back


@dataclass(frozen=True)
class Model:
    key: str
    names: tuple[str, ...]
    tokenizer: Tokenizer
    tool_format: str | None = None
    parses_reasoning: bool = False


class Listing(NamedTuple):
    name: str
    max_model_len: int | None  # None while no engine serves it
    parent: str | None = None  # of an adapter


def load_model(checkpoint: Checkpoint, settings: FrontendSettings) -> Model:
    tokenizer = Tokenizer(checkpoint, settings.chat_template)
    shown = (name for sign, name in SIGNS_IN_TEMPLATES.items() if sign in tokenizer.template)
    detected = next(shown, None)
    tools = settings.tool_call_parser or detected
    return Model(
        checkpoint.key(), checkpoint.names, tokenizer, tools, bool(settings.reasoning_parser)
    )


class Catalog:
    def __init__(self, bus: GatewayBus, models: Sequence[Model]) -> None:
        self.models = models
        self.draining = False
        self._bus = bus
        # By model key and engine id: the engine's card, and when it was last heard.
        self._heard: dict[str, dict[str, tuple[ModelCard, float]]] = {m.key: {} for m in models}

    async def watch(self) -> None:
        """Remember engines, and log when those of a model begin or cease to differ."""
        logged: dict[str, list[str]] = {model.key: [] for model in self.models}
        while True:
            for model in self.models:
                self._remember(model)
                found = self.differences(model)
                if found and found != logged[model.key]:
                    log.warning("a model's engines differ", model=model.names[0], differ_in=found)
                elif logged[model.key] and not found:
                    log.info("a model's engines no longer differ", model=model.names[0])
                logged[model.key] = found
            await asyncio.sleep(LOOK_SECONDS)

    def find(self, name: str | None) -> tuple[Model, str]:
        """The model, and the adapter if the name is one's."""
        if not name and len(self.models) == 1:
            return self.models[0], ""
        for model in self.models:
            if name in model.names:
                return model, ""
        for cards_of in self._cards, self._recent_cards:
            for model in self.models:
                if name and any(name in card.adapters for card in cards_of(model)):
                    return model, name
        known = ", ".join(each.name for each in self.listings())
        if not name:
            raise RequestError(f"model must be one of: {known}", "model")
        for model in self.models:
            try:
                self.engines(model)
            except UnavailableError as error:
                raise UnavailableError(
                    f"the model {name[:300]!r} is unknown, and may be an adapter of "
                    f"{model.names[0]}: {error.message}"
                ) from error
        raise RequestError(
            f"the model {name[:300]!r} does not exist; this server has: {known}",
            "model",
            HTTPStatus.NOT_FOUND,
        )

    def engines(self, model: Model, adapter: str = "") -> Sequence[EngineStatus]:
        """Raises UnavailableError, with the cause, if the model cannot be served now."""
        if self.draining:
            raise UnavailableError(SHUTTING_DOWN)
        engines = self._bus.engines(model.key)
        if adapter:
            engines = [engine for engine in engines if adapter in engine.card.adapters]
            if not engines:
                raise UnavailableError(f"no engine that is up has the adapter {adapter!r}")
        return engines

    def card(self, model: Model, adapter: str = "", *, can_wait: bool = False) -> ModelCard:
        """The widest limits, since a request goes only to an engine that can serve it.

        A caller that can wait may also count on an engine that is expected back.
        """
        cards = [engine.card for engine in self.engines(model, adapter)]
        random.shuffle(cards)  # a call may be tied to this card's weights, and all should get some
        if can_wait:
            cards += [c for c in self._recent_cards(model) if not adapter or adapter in c.adapters]
        return max(cards, key=lambda card: card.max_model_len)

    def usual_context(self, model: Model, adapter: str) -> int:
        """The context that an answer with no max_tokens may fill.

        The longest would send all such calls to one engine, and the shortest might cut them short.
        """
        lengths = [engine.card.max_model_len for engine in self.engines(model, adapter)]
        return min(length for length in lengths if 2 * length >= max(lengths))

    def differences(self, model: Model) -> list[str]:
        return differences(self._cards(model))

    def is_ready(self, model: Model, adapter: str = "") -> bool:
        with contextlib.suppress(UnavailableError):
            return not all(engine.load.stalled for engine in self.engines(model, adapter))
        return False

    def listings(self) -> list[Listing]:
        found = []
        for model in self.models:
            cards = self._cards(model)
            length = max((card.max_model_len for card in cards), default=None)
            found += [Listing(name, length) for name in model.names]
            for adapter in sorted({name for card in cards for name in card.adapters}):
                found.append(
                    Listing(adapter, self.card(model, adapter).max_model_len, model.names[0])
                )
        return found

    def _live(self, model: Model) -> Sequence[EngineStatus]:
        with contextlib.suppress(UnavailableError):
            return self.engines(model)
        return []

    def _cards(self, model: Model) -> list[ModelCard]:
        return [engine.card for engine in self._live(model)]

    def _recent_cards(self, model: Model) -> list[ModelCard]:
        return [card for card, _ in self._heard[model.key].values()]

    def _remember(self, model: Model) -> None:
        now = time.monotonic()
        heard = self._heard[model.key]
        heard.update((engine.engine_id, (engine.card, now)) for engine in self._live(model))
        for engine_id, (_, last_heard) in list(heard.items()):
            if now > last_heard + MEMORY_SECONDS:
                del heard[engine_id]
