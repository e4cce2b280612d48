"""The models that a gateway fronts, and what their engines say of them."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.frontend.tool_calls import SIGNS_IN_TEMPLATES
from tailrace_gateway.settings import FrontendSettings
from tailrace_shared.bus.interface import GatewayBus
from tailrace_shared.checkpoint import Checkpoint
from tailrace_shared.errors import RequestError, UnavailableError
from tailrace_shared.v1.events_pb2 import EngineStatus, ModelCard

SHUTTING_DOWN = "the server is shutting down"


@dataclass(frozen=True)
class Model:
    key: str
    names: tuple[str, ...]
    tokenizer: Tokenizer
    tool_format: str | None = None
    reasons: bool = False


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
        self.models, self.draining, self._bus = models, False, bus

    def find(self, name: str | None) -> tuple[Model, str]:
        """The model, and the adapter if the name is one's."""
        if not name and len(self.models) == 1:
            return self.models[0], ""
        for model in self.models:
            if name in model.names:
                return model, ""
        listings = self.listings()
        if parent := next((each.parent for each in listings if each.name == name), None):
            return self.find(parent)[0], str(name)
        known = ", ".join(each.name for each in listings)
        if not name:
            raise RequestError(f"model must be one of: {known}", "model")
        if not any(each.max_model_len for each in listings):
            self.engines(self.models[0])  # only an engine can say that it is no adapter
        raise RequestError(
            f"the model {name[:300]!r} does not exist; this server has: {known}",
            "model",
            HTTPStatus.NOT_FOUND,
        )

    def engines(self, model: Model) -> Sequence[EngineStatus]:
        """Raises UnavailableError, with the cause, if the model cannot be served now."""
        if self.draining:
            raise UnavailableError(SHUTTING_DOWN)
        return self._bus.engines(model.key)

    def card(self, model: Model) -> ModelCard:
        """The strictest limits, since any of the engines may end up with a request."""
        return min((e.card for e in self.engines(model)), key=lambda card: card.max_model_len)

    def is_ready(self, model: Model) -> bool:
        with contextlib.suppress(UnavailableError):
            return not all(engine.load.stalled for engine in self.engines(model))
        return False

    def listings(self) -> list[Listing]:
        found = []
        for model in self.models:
            length, adapters = None, set()
            with contextlib.suppress(UnavailableError):
                length = self.card(model).max_model_len
                adapters = set.intersection(*(set(e.card.adapters) for e in self.engines(model)))
            found += [Listing(name, length) for name in model.names]
            found += [Listing(name, length, model.names[0]) for name in sorted(adapters)]
        return found
