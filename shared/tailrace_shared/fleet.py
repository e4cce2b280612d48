"""The engines of one model may differ. These functions say which can serve a request."""

from collections.abc import Sequence

from tailrace_shared.events import CONTINUATION_VERSION
from tailrace_shared.v1.events_pb2 import ModelCard, Request

# The features that an engine lists in its model card. Other releases read these strings.
CONTINUATION = "continuation"  # the engine reads requests of version 2
OUT_OF_ORDER = "overtaking"  # the engine understands a commit that is marked as out of order
POOLING = "pooling"  # the engine reads a request's `pooling`
FEATURES = CONTINUATION, OUT_OF_ORDER, POOLING  # every engine has these
IMAGES = "images"  # the engine has loaded the model's vision tower


def fingerprint_for(request: Request, card: ModelCard) -> str:
    """The fingerprint of the weights that would serve the request. Empty for an old release."""
    if request.adapter:
        return card.adapter_fingerprints.get(request.adapter, "")
    return card.fingerprint


def context_needed(request: Request, card: ModelCard) -> int:
    if card.embeds:
        return len(request.prompt)
    return len(request.prompt) + request.sampling.max_tokens


def shortfall(request: Request, card: ModelCard, fingerprint: str) -> str | None:
    """What the engine lacks to serve the request, or None if it can serve it.

    `fingerprint` names the weights that the request must stay with. If it is empty, any will do.
    """
    if request.adapter and request.adapter not in card.adapters:
        return f"the adapter {request.adapter!r}"
    needed = context_needed(request, card)
    if needed > card.max_model_len:
        return f"a context of {needed} tokens"
    offered = fingerprint_for(request, card)
    if fingerprint and offered and offered != fingerprint:
        return f"the weights that this answer began with (fingerprint {fingerprint})"
    if request.images and IMAGES not in card.features:
        return "the model's vision tower"
    if request.version >= CONTINUATION_VERSION and CONTINUATION not in card.features:
        return "a release that can continue another engine's request"
    if request.HasField("pooling") and POOLING not in card.features:
        return "a release that takes dimensions and use_activation"
    return None


def differences(cards: Sequence[ModelCard]) -> list[str]:
    """The aspects in which these engines differ, under the names that /health gives them."""
    aspects: dict[str, list[object]] = {
        "weights": [card.fingerprint for card in cards if card.fingerprint],
        "adapters": [set(card.adapters) for card in cards],
        "adapter_weights": [
            dict(card.adapter_fingerprints) for card in cards if card.adapter_fingerprints
        ],
        "max_model_len": [card.max_model_len for card in cards],
        "generation_config": [(card.defaults, list(card.eos_token_ids)) for card in cards],
        "features": [set(card.features) for card in cards],
    }
    return [name for name, values in aspects.items() if any(each != values[0] for each in values)]
