"""Turns a caller's prompts or conversation into token ids that fit the model."""

import asyncio
from collections.abc import Sequence

from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.long_texts import (
    SHORT_BYTES,
    batches,
    check_text_size,
    encode,
    surely_has_more_tokens,
    utf8_length,
)
from tailrace_gateway.frontend.input.options import Options, Prompt
from tailrace_gateway.frontend.tokenizer import OFF_LOOP_CHARACTERS, Tokenizer
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import ModelCard
from tailrace_shared.validation import check_prompt

Source = Chat | Sequence[Prompt]

CHARACTERS_A_TOKEN = 128  # more than any real text has
USUAL_CHARACTERS_A_TOKEN = 8  # more than most have


async def tokenize(
    tokenizer: Tokenizer, source: Chat | str, special: bool | None, limits: LimitSettings
) -> list[int]:
    """All of a text or a conversation, whatever the model's context."""
    is_chat = isinstance(source, Chat)
    prompts = await render(tokenizer, source if isinstance(source, Chat) else [source])
    if special is None:
        special = not is_chat  # a template writes its own special tokens
    param = "messages" if is_chat else "prompt"
    [ids] = await to_ids(tokenizer, prompts, limits, param, special=special)
    return ids


async def to_ids(
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    limits: LimitSettings,
    param: str,
    *,
    special: bool,
) -> list[list[int]]:
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    encoded = iter(await encode(tokenizer, texts, limits, param, special=special))
    return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]


async def render(tokenizer: Tokenizer, source: Source) -> Sequence[Prompt]:
    if not isinstance(source, Chat):
        return source
    long = sum(len(each.content) + 64 for each in source.messages) > OFF_LOOP_CHARACTERS
    return [await asyncio.to_thread(tokenizer.render, source) if long else tokenizer.render(source)]


async def fit(
    tokenizer: Tokenizer, source: Source, options: Options, card: ModelCard, limits: LimitSettings
) -> tuple[list[list[int]], list[bool]]:
    """The prompts, and whether each was cut. It stops at the first that does not fit."""
    is_chat = isinstance(source, Chat)
    keep = kept_tokens(options, card)
    param = "messages" if is_chat else "input" if card.embeds else "prompt"
    special = not is_chat if options.add_special_tokens is None else options.add_special_tokens
    generates = not card.embeds and options.max_tokens != 0
    fitted = []
    were_cut = []
    for batch in batches(await render(tokenizer, source)):
        if keep:
            shortened = [shorten(prompt, card, limits) for prompt in batch]
        else:
            shortened = batch
            for prompt in batch:
                await check_text_length(tokenizer, prompt, card, param)
        encoded = await to_ids(tokenizer, shortened, limits, param, special=special)
        for given, short, whole in zip(batch, shortened, encoded, strict=True):
            prompt = truncate(whole, keep, card, tokenizer)
            was_cut = len(prompt) < len(whole)
            if isinstance(given, str) and len(short) < len(given) and not was_cut:
                # The tokens to keep reach into the text that was left out.
                check_text_size(utf8_length(given), limits, param)
            check_prompt(prompt, card, param, generates=generates)
            fitted.append(prompt)
            were_cut.append(was_cut)
    return fitted, were_cut


async def check_text_length(
    tokenizer: Tokenizer, prompt: Prompt, card: ModelCard, param: str
) -> None:
    """Refuses a text that is far too long, without tokenizing all of it."""
    if not isinstance(prompt, str):
        return
    context = card.max_model_len
    suspect = max(SHORT_BYTES, context * USUAL_CHARACTERS_A_TOKEN)
    if len(prompt) > context * CHARACTERS_A_TOKEN or (
        len(prompt) > suspect and await surely_has_more_tokens(tokenizer, prompt, context)
    ):
        raise RequestError(
            f"the model's maximum context length is {context} tokens, "
            f"but {param} has {len(prompt)} characters",
            param,
        )


def shorten(prompt: Prompt, card: ModelCard, limits: LimitSettings) -> Prompt:
    """Leaves out, before it is tokenized, text that `truncate` is going to drop."""
    if not isinstance(prompt, str):
        return prompt
    characters = card.max_model_len * CHARACTERS_A_TOKEN
    text = prompt[:characters] if card.embeds else prompt[-characters:]
    most = limits.max_tokenize_bytes
    if utf8_length(text) <= most:
        return text
    raw = text.encode(errors="replace")
    return (raw[:most] if card.embeds else raw[-most:]).decode(errors="ignore")


def kept_tokens(options: Options, card: ModelCard) -> int | None:
    """-1 keeps as many as leave room for the output."""
    keep = options.truncate_prompt_tokens
    if keep == 0:
        raise RequestError(
            "truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens"
        )
    output = 0 if card.embeds else 1 if options.max_tokens is None else options.max_tokens
    return max(1, card.max_model_len - output) if keep == -1 else keep


def truncate(
    prompt: list[int], keep: int | None, card: ModelCard, tokenizer: Tokenizer
) -> list[int]:
    """Generation keeps the end. An embedding keeps the start and the closing tokens."""
    if not keep or len(prompt) <= keep:
        return prompt
    if not card.embeds:
        return prompt[-keep:]
    closing = tokenizer.closing_tokens(prompt)
    return (prompt[: max(0, keep - len(closing))] + closing)[-keep:]
