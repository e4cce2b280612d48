"""Checks that a request is valid. The gateway does this, and the engine does it again."""

import math
from collections.abc import Collection
from http import HTTPStatus

from tailrace_shared.errors import RequestError
from tailrace_shared.fleet import IMAGES
from tailrace_shared.settings import MAX_LOGPROBS
from tailrace_shared.v1.events_pb2 import ModelCard, Request, SamplingParams

RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_k": (-1, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 1e6),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
MAX_LOGIT_BIAS = 100


def check_request(request: Request, card: ModelCard) -> None:
    """Raise a RequestError that names the first invalid field."""
    if request.adapter and request.adapter not in card.adapters:
        raise RequestError(
            f"this engine has no adapter {request.adapter!r}",
            param="model",
            status=HTTPStatus.NOT_FOUND,
        )
    check_prompt(request.prompt, card)
    if card.embeds:
        check_pooling(request, card)
        return
    check_images(request, card)
    sampling = request.sampling
    check_sampling(sampling, card)
    total = len(request.prompt) + sampling.max_tokens
    if total > card.max_model_len:
        reason = (
            f"the prompt's {len(request.prompt)} and max_tokens of {sampling.max_tokens} "
            f"make {total}"
        )
        raise context_exceeded(card, reason, "max_tokens")


def check_images(request: Request, card: ModelCard) -> None:
    if request.images and IMAGES not in card.features:
        raise RequestError("this engine does not read images")
    end = 0
    for image in request.images:
        if not (image.spans and image.digest):
            raise RequestError("an image needs its spans and its digest")
        for span in image.spans:
            if span.start < end or not span.length:
                raise RequestError("the spans of images must be in order, and not be empty")
            end = span.start + span.length
    if end >= len(request.prompt):
        raise RequestError("a prompt must go on after its last image", "prompt")


def check_pooling(request: Request, card: ModelCard) -> None:
    pooling = request.pooling
    if card.embedding_size and pooling.dimensions > card.embedding_size:
        raise RequestError(
            f"dimensions must be at most {card.embedding_size}, not {pooling.dimensions}",
            "dimensions",
        )
    if len(pooling.token_type_ids) not in (0, len(request.prompt)):
        raise RequestError("token_type_ids must have one value for each token")


def context_exceeded(card: ModelCard, reason: str, param: str) -> RequestError:
    """LiteLLM knows this error by its first words, and LangChain by its last."""
    return RequestError(
        f"This model's maximum context length is {card.max_model_len} tokens, any output "
        f"included, but {reason} (context_length_exceeded)",
        param,
    )


def check_prompt(prompt: Collection[int], card: ModelCard, param: str = "prompt") -> None:
    if not prompt:
        raise RequestError(f"{param} must have at least 1 token", param)
    if len(prompt) > card.max_model_len:
        raise context_exceeded(card, f"{param} has {len(prompt)}", param)
    check_token_ids(prompt, card, param)


def check_sampling(sampling: SamplingParams, card: ModelCard) -> None:
    for name, (least, most) in RANGES.items():
        value = getattr(sampling, name)
        if not least <= value <= most:
            limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise RequestError(f"{name} must be {limit}, not {value}", name)
    if sampling.top_p == 0:
        raise RequestError("top_p must be above 0 and at most 1, not 0", "top_p")
    if sampling.min_tokens > sampling.max_tokens:
        raise RequestError(
            f"min_tokens must be at most max_tokens ({sampling.max_tokens}), "
            f"not {sampling.min_tokens}",
            "min_tokens",
        )
    for name in "logit_bias", "stop_token_ids", "allowed_token_ids", "thinking":
        check_token_ids(getattr(sampling, name), card, name)
    for word in sampling.bad_words:
        check_token_ids(word.ids, card, "bad_words")
    if len(sampling.thinking) not in (0, 2) or not all(word.ids for word in sampling.bad_words):
        raise RequestError("thinking must have two tokens, and each of bad_words at least one")
    if not all(abs(bias) <= MAX_LOGIT_BIAS for bias in sampling.logit_bias.values()):
        raise RequestError(
            f"logit_bias values must be from -{MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}", "logit_bias"
        )
    allowed = set(sampling.allowed_token_ids)
    if sampling.min_tokens and allowed and allowed <= set(sampling.stop_token_ids):
        raise RequestError(
            "allowed_token_ids holds only stop tokens, which min_tokens forbids",
            "allowed_token_ids",
        )


def check_token_ids(ids: Collection[int], card: ModelCard, param: str) -> None:
    if not ids:
        return
    for token in min(ids), max(ids):
        if not 0 <= token < card.vocab_size:
            raise RequestError(
                f"{param} has the token id {token}; ids go from 0 to {card.vocab_size - 1}", param
            )
