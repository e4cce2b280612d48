"""The engines of one model may differ. This says which of them can serve a request."""

from collections.abc import Sequence

from tailrace_shared.events import CONTINUATION_VERSION
from tailrace_shared.v1.events_pb2 import ModelCard, Request

CONTINUATION = "continuation"  # it reads requests of version 2
OVERTAKING = "overtaking"  # it knows that a partition's last owner may have begun any record
FEATURES = CONTINUATION, OVERTAKING


def fingerprint_for(request: Request, card: ModelCard) -> str:
    """Empty for an engine of a release that had no fingerprints."""
    if request.adapter:
        return card.adapter_fingerprints.get(request.adapter, "")
    return card.fingerprint


def context_needed(request: Request, card: ModelCard) -> int:
    return len(request.prompt) + (0 if card.embeds else request.sampling.max_tokens)


def shortfall(request: Request, card: ModelCard, fingerprint: str) -> str | None:
    """What the engine lacks to serve the request with these weights, or None if it can."""
    if request.adapter and request.adapter not in card.adapters:
        return f"the adapter {request.adapter!r}"
    needed = context_needed(request, card)
    if needed > card.max_model_len:
        return f"a context of {needed} tokens"
    own = fingerprint_for(request, card)
    if fingerprint and own and own != fingerprint:
        return f"the weights that this answer began with (fingerprint {fingerprint})"
    if request.version >= CONTINUATION_VERSION and CONTINUATION not in card.features:
        return "a release that can continue another engine's request"
    return None


def differences(cards: Sequence[ModelCard]) -> list[str]:
    """What these engines do not have in common."""
    aspects: dict[str, list[object]] = {
        "weights": [card.fingerprint for card in cards if card.fingerprint],
        "adapters": [set(card.adapters) for card in cards],
        "adapter_weights": [dict(c.adapter_fingerprints) for c in cards if c.adapter_fingerprints],
        "max_model_len": [card.max_model_len for card in cards],
        "generation_config": [(card.defaults, list(card.eos_token_ids)) for card in cards],
        "features": [set(card.features) for card in cards],
    }
    return [name for name, values in aspects.items() if any(each != values[0] for each in values)]
