"""Turns a caller's prompts or conversation into token ids that fit the model."""

import asyncio
from collections.abc import Sequence

from tailrace_gateway.frontend.chat import Chat
from tailrace_gateway.frontend.options import Options, Prompt
from tailrace_gateway.frontend.tokenizer import OFF_LOOP_CHARACTERS, Tokenizer
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import ModelCard
from tailrace_shared.validation import check_prompt

Source = Chat | Sequence[Prompt]

CHARACTERS_A_TOKEN = 128  # more than any real text has; tokenizing takes memory by the character


async def tokenize(tokenizer: Tokenizer, source: Source, special: bool | None) -> list[list[int]]:
    prompts = await render(tokenizer, source)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    # A template writes its own special tokens.
    special = not isinstance(source, Chat) if special is None else special
    encoded = iter(await tokenizer.encode(texts, add_special_tokens=special))
    return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]


async def render(tokenizer: Tokenizer, source: Source) -> Sequence[Prompt]:
    if not isinstance(source, Chat):
        return source
    long = sum(len(each.content) + 64 for each in source.messages) > OFF_LOOP_CHARACTERS
    return [await asyncio.to_thread(tokenizer.render, source) if long else tokenizer.render(source)]


async def fit(
    tokenizer: Tokenizer, source: Source, options: Options, card: ModelCard
) -> tuple[list[list[int]], list[bool]]:
    """The prompts, and whether each was cut."""
    is_chat, keep = isinstance(source, Chat), kept_tokens(options, card)
    param = "messages" if is_chat else "input" if card.embeds else "prompt"
    most, prompts = card.max_model_len * CHARACTERS_A_TOKEN, await render(tokenizer, source)
    if not keep and (longest := max(len(p) * isinstance(p, str) for p in prompts)) > most:
        raise RequestError(
            f"the model's maximum context length is {card.max_model_len} tokens, "
            f"but {param} has {longest} characters",
            param,
        )
    if keep:
        prompts = [
            p if isinstance(p, list) else p[:most] if card.embeds else p[-most:] for p in prompts
        ]
    special = not is_chat if options.add_special_tokens is None else options.add_special_tokens
    whole = await tokenize(tokenizer, prompts, special)
    fitted = [truncate(prompt, keep, card, tokenizer) for prompt in whole]
    for prompt in fitted:
        check_prompt(prompt, card, param, generates=not card.embeds and options.max_tokens != 0)
    return fitted, [len(a) < len(b) for a, b in zip(fitted, whole, strict=True)]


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
    """Generation keeps the end. An embedding keeps the start and the closing token."""
    if not keep or len(prompt) <= keep:
        return prompt
    if not card.embeds:
        return prompt[-keep:]
    closing = prompt[-1:] if prompt[-1] in tokenizer.special_ids else []
    return prompt[: keep - len(closing)] + closing
