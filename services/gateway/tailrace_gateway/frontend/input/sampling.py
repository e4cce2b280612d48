"""Resolves a caller's options into the SamplingParams that an engine gets."""

from typing import Any

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.input.options import Options
from tailrace_gateway.frontend.request import FrontendRequest
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import ModelCard, SamplingParams

# These fields of SamplingParams are worked out here, or for each request in prepare.py. Every
# other field is copied from the option of the same name, so a new one needs no code here.
DERIVED_FIELDS = frozenset(
    ["max_tokens", "seed", "stop_token_ids", "bad_words", "grammar", "thinking", "prompt_logprobs"]
)
COPIED_FIELDS = [
    name for name in SamplingParams.DESCRIPTOR.fields_by_name if name not in DERIVED_FIELDS
]
# The values that change nothing, for options that neither the caller nor the model sets.
NEUTRAL_VALUES = {
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_k": 0,
    "repetition_penalty": 1.0,
}
DEFAULT_COMPLETION_TOKENS = 16
LEAST_TOP_P = 1e-9  # It keeps only the likeliest token, which is what a client means by 0.


async def resolve_sampling(
    request: FrontendRequest, model: Model, card: ModelCard, *, grammar: str
) -> SamplingParams:
    """Fill in every field but max_tokens and seed, which differ between a call's requests."""
    options = request.options
    stop_token_ids = set(options.stop_token_ids)
    if grammar or not options.ignore_eos:  # EOS is the only way out of a finished grammar.
        stop_token_ids.update(eos_token_ids(model, card))
    prompt_logprobs = options.prompt_logprobs
    if prompt_logprobs is None and options.echo:
        prompt_logprobs = options.logprobs
    sampling = SamplingParams(
        **copy_by_name(options, card),
        stop_token_ids=sorted(stop_token_ids),
        grammar=grammar,
        prompt_logprobs=prompt_logprobs,
    )
    for token_ids in await encode_bad_words(options.bad_words, model.tokenizer):
        sampling.bad_words.add(ids=token_ids)
    return sampling


def eos_token_ids(model: Model, card: ModelCard) -> frozenset[int]:
    """After a fine-tune, often only the tokenizer names the token that ends a turn."""
    tokenizer = model.tokenizer
    own = [tokenizer.added_token_ids.get(form.stop_token) for form in tokenizer.reply_format.calls]
    own.append(tokenizer.eos_token_id)
    in_model = [each for each in own if each is not None and each < card.vocab_size]
    return frozenset([*card.eos_token_ids, *in_model])


def copy_by_name(options: Options, card: ModelCard) -> dict[str, Any]:
    """For each of COPIED_FIELDS: the caller's value, or else the model's, or else the neutral."""
    model_defaults = {field.name: value for field, value in card.defaults.ListFields()}
    defaults = NEUTRAL_VALUES | model_defaults
    values = {}
    for name in COPIED_FIELDS:
        value = getattr(options, name)
        values[name] = defaults.get(name) if value is None else value
    if values["top_p"] == 0:
        values["top_p"] = LEAST_TOP_P
    return values


async def encode_bad_words(words: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """A word has other tokens after a space than without one, so both spellings are banned."""
    if not words:
        return []
    spellings = []
    for word in words:
        spellings += [word.lstrip(), " " + word.lstrip()]
    encoded = await tokenizer.encode(spellings, add_special_tokens=False)
    return [token_ids for token_ids in encoded if token_ids]


def resolve_max_tokens(
    request: FrontendRequest, card: ModelCard, *, num_prompt_tokens: int, usual_context: int
) -> int:
    """The caller's max_tokens, or else a default that fits the context.

    The default stays within `usual_context`, which most engines have, if the prompt allows it.
    """
    options = request.options
    scores_prompt = options.echo or options.prompt_logprobs is not None
    if options.max_tokens == 0 and not scores_prompt:
        raise RequestError(
            "max_tokens must be at least 1, or 0 with echo or prompt_logprobs", "max_tokens"
        )
    if options.max_tokens and request.clamps_max_tokens:
        return max(1, min(options.max_tokens, card.max_model_len - num_prompt_tokens))
    if options.max_tokens is not None:
        return options.max_tokens
    fits_usual_context = num_prompt_tokens + options.min_tokens < usual_context
    context = usual_context if fits_usual_context else card.max_model_len
    room = max(1, context - num_prompt_tokens)
    if request.chat or request.may_fill_context:
        return min(room, card.defaults.max_tokens or room)
    return min(room, DEFAULT_COMPLETION_TOKENS)
