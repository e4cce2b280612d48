"""The models that a gateway serves, and what their engines report about them."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import NamedTuple

import structlog

from tailrace_gateway.frontend.images.reader import ImageReader
from tailrace_gateway.frontend.tokenizer import NoSuchTokenError, Tokenizer
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.fleet import IMAGES, differences
from tailrace_shared.images.processors import why_no_images
from tailrace_shared.v1.events_pb2 import EngineStatus, Load, ModelCard

log = structlog.get_logger()

SHUTTING_DOWN = "the server is shutting down"
POLL_SECONDS = 0.5
REMEMBER_SECONDS = 900  # An engine that has gone is expected back for this long.


@dataclass(frozen=True)
class Model:
    key: str  # identifies the model on the bus
    names: tuple[str, ...]  # that clients may use
    tokenizer: Tokenizer
    images: ImageReader | None = None
    why_no_images: str = "it reads only text"


class Listing(NamedTuple):
    """A name that clients may ask for: a model's or an adapter's."""

    name: str
    max_model_len: int | None  # None while no engine serves it
    parent: str | None = None  # an adapter's base model


class Sighting(NamedTuple):
    """The last time that an engine was seen alive, and its card at that time."""

    card: ModelCard
    time: float


def load_model(checkpoint: Checkpoint, settings: FrontendSettings) -> Model:
    tokenizer = Tokenizer(checkpoint, settings)
    model = Model(checkpoint.key(), checkpoint.names, tokenizer)
    reason = why_no_images(checkpoint)
    if reason:
        return replace(model, why_no_images=reason)
    try:
        reader = ImageReader(checkpoint, tokenizer.spell_added_token, settings.media)
    except NoSuchTokenError as error:
        reason = f"its tokenizer lacks the special token {error} that config.json names"
        log.warning("the model is served without images", model=model.names[0], reason=reason)
        return replace(model, why_no_images=reason)
    return replace(model, images=reader)


class Catalog:
    """Each engine publishes a ModelCard with its limits. One model's cards need not be equal."""

    def __init__(self, bus: GatewayBus, models: Sequence[Model]) -> None:
        self.models = models
        self.draining = False
        self._bus = bus
        # By model key, and then by engine id.
        self._sightings: dict[str, dict[str, Sighting]] = {model.key: {} for model in models}

    async def watch(self) -> None:
        """Remember the engines that are seen, and log when a model's start or stop differing."""
        logged: dict[str, list[str]] = {model.key: [] for model in self.models}
        while True:
            for model in self.models:
                self._remember_engines(model)
                found = self.differences(model)
                if found and found != logged[model.key]:
                    log.warning("a model's engines differ", model=model.names[0], differ_in=found)
                elif logged[model.key] and not found:
                    log.info("a model's engines no longer differ", model=model.names[0])
                logged[model.key] = found
            await asyncio.sleep(POLL_SECONDS)

    def find(self, name: str | None) -> tuple[Model, str]:
        """Return the model that has this name, and the adapter's name if it is an adapter."""
        if not name and len(self.models) == 1:
            return self.models[0], ""
        if not name:
            raise RequestError(f"model must be one of: {self._known_names()}", "model")
        for model in self.models:
            if name in model.names:
                return model, ""
        for cards_of in self._live_cards, self._recent_cards:
            for model in self.models:
                if any(name in card.adapters for card in cards_of(model)):
                    return model, name
        raise self.unknown_name_error(name)

    def engines(
        self, model: Model, adapter: str = "", *, for_images: bool = False
    ) -> Sequence[EngineStatus]:
        """Return the live engines, or raise UnavailableError with the reason why there are none."""
        if self.draining:
            raise UnavailableError(SHUTTING_DOWN)
        engines = self._bus.engines(model.key)
        if adapter:
            engines = [engine for engine in engines if adapter in engine.card.adapters]
            if not engines:
                raise UnavailableError(f"no engine that is up has the adapter {adapter!r}")
        if for_images:
            engines = [engine for engine in engines if IMAGES in engine.card.features]
            if not engines:
                raise UnavailableError("no engine that is up has the model's vision tower")
        return engines

    def reads_images(self, model: Model) -> bool:
        """Whether an engine that is up or is expected back does, or none is known."""
        cards = self._live_cards(model) + self._recent_cards(model)
        return not cards or any(IMAGES in card.features for card in cards)

    def card(
        self, model: Model, adapter: str = "", *, can_wait: bool = False, for_images: bool = False
    ) -> ModelCard:
        """The card with the longest context. The bus sends a request to an engine that fits it.

        A caller that can wait may also count on an engine that is expected back.
        """
        cards = [engine.card for engine in self.engines(model, adapter, for_images=for_images)]
        # A call may be tied to this card's weights, so break ties at random to spread the load.
        random.shuffle(cards)
        if can_wait:
            for card in self._recent_cards(model):
                has_adapter = not adapter or adapter in card.adapters
                if has_adapter and (IMAGES in card.features or not for_images):
                    cards.append(card)
        return max(cards, key=lambda card: card.max_model_len)

    def usual_context(self, model: Model, adapter: str, *, for_images: bool = False) -> int:
        """The context length that an answer with no max_tokens may fill.

        It is the shortest that is at least half of the longest. The longest would send all such
        calls to one engine, and the very shortest might cut their answers short.
        """
        engines = self.engines(model, adapter, for_images=for_images)
        lengths = [engine.card.max_model_len for engine in engines]
        return min(length for length in lengths if 2 * length >= max(lengths))

    def differences(self, model: Model) -> list[str]:
        """The aspects, such as "weights", in which the model's live engines differ."""
        return differences(self._live_cards(model))

    def is_ready(self, model: Model, adapter: str = "") -> bool:
        return any(not engine.load.stalled for engine in self._live_engines(model, adapter))

    def loads(self) -> dict[str, dict[str, Load]]:
        """By the model's name, and then by the engine's id."""
        return {
            model.names[0]: {each.engine_id: each.load for each in self._live_engines(model)}
            for model in self.models
        }

    def listings(self) -> list[Listing]:
        listings = []
        for model in self.models:
            cards = self._live_cards(model)
            longest = max((card.max_model_len for card in cards), default=None)
            listings += [Listing(name, longest) for name in model.names]
            adapters = {name for card in cards for name in card.adapters}
            for adapter in sorted(adapters):
                max_model_len = self.card(model, adapter).max_model_len
                listings.append(Listing(adapter, max_model_len, parent=model.names[0]))
        return listings

    def _known_names(self) -> str:
        return ", ".join(listing.name for listing in self.listings())

    def unknown_name_error(self, name: str) -> RequestError:
        """Only engines know the adapters, so the name may be right if a model has no engine."""
        for model in self.models:
            try:
                self.engines(model)
            except UnavailableError as error:
                return UnavailableError(
                    f"the model {name[:300]!r} is unknown, and may be an adapter of "
                    f"{model.names[0]}: {error.message}"
                )
        return RequestError(
            f"the model {name[:300]!r} does not exist; this server has: {self._known_names()}",
            "model",
            HTTPStatus.NOT_FOUND,
        )

    def _live_engines(self, model: Model, adapter: str = "") -> Sequence[EngineStatus]:
        try:
            return self.engines(model, adapter)
        except UnavailableError:
            return []

    def _live_cards(self, model: Model) -> list[ModelCard]:
        return [engine.card for engine in self._live_engines(model)]

    def _recent_cards(self, model: Model) -> list[ModelCard]:
        return [sighting.card for sighting in self._sightings[model.key].values()]

    def _remember_engines(self, model: Model) -> None:
        now = time.monotonic()
        sightings = self._sightings[model.key]
        for engine in self._live_engines(model):
            sightings[engine.engine_id] = Sighting(engine.card, now)
        for engine_id, sighting in list(sightings.items()):
            if now > sighting.time + REMEMBER_SECONDS:
                del sightings[engine_id]
