"""Turns a caller's prompts or conversation into token ids that fit the model."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from tailrace_gateway.frontend.catalog import Model
from tailrace_gateway.frontend.images import spans
from tailrace_gateway.frontend.images.prompts import ImagePromptTokenizer
from tailrace_gateway.frontend.input.chat import Chat
from tailrace_gateway.frontend.input.long_texts import (
    SHORT_TEXT_BYTES,
    encode,
    split_into_batches,
    surely_has_more_tokens,
    utf8_length,
)
from tailrace_gateway.frontend.input.options import Options, Prompt
from tailrace_gateway.frontend.limits.checks import check_text_size
from tailrace_gateway.frontend.request import FrontendRequest, Pair
from tailrace_gateway.frontend.templates.pairs import truncated_lengths
from tailrace_gateway.frontend.tokenizer import MAX_CHARACTERS_ON_LOOP, Tokenizer
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError
from tailrace_shared.v1.events_pb2 import Image, ModelCard
from tailrace_shared.validation import check_prompt, context_exceeded

MAX_CHARACTERS_PER_TOKEN = 128  # more than any real text has
USUAL_CHARACTERS_PER_TOKEN = 8  # more than most texts have
TEMPLATE_CHARACTERS_PER_MESSAGE = 64  # a guess at what a template adds
HOW_TO_CUT = "shorten it, or set truncate_prompt_tokens to -1 to have it cut"


class TokenizedPrompt(NamedTuple):
    token_ids: list[int]
    was_truncated: bool
    token_type_ids: Sequence[int] = ()
    images: Sequence[Image] = ()


async def tokenize(
    model: Model,
    chat_or_text: Chat | str,
    limits: LimitSettings,
    *,
    add_special_tokens: bool | None,
) -> list[int]:
    """Tokenize all of a text or a conversation, even if it does not fit the model's context."""
    is_chat = isinstance(chat_or_text, Chat)
    adds = adds_special_tokens(add_special_tokens, is_chat=is_chat)
    if isinstance(chat_or_text, str):
        text = chat_or_text
    elif chat_or_text.images.parts:
        tokenizer = ImagePromptTokenizer(
            model, chat_or_text.images, limits, add_special_tokens=adds
        )
        token_ids, _ = await tokenizer.tokenize(chat_or_text)
        return token_ids
    else:
        text = await render(model.tokenizer, chat_or_text)
    param = "messages" if is_chat else "prompt"
    [token_ids] = await encode(
        model.tokenizer, [text], limits, param=param, add_special_tokens=adds
    )
    return token_ids


def adds_special_tokens(asked: bool | None, *, is_chat: bool) -> bool:
    """By default a conversation gets none, since its template writes its own."""
    return not is_chat if asked is None else asked


async def render(tokenizer: Tokenizer, chat: Chat) -> str:
    length = sum(len(each.content) + TEMPLATE_CHARACTERS_PER_MESSAGE for each in chat.messages)
    if length > MAX_CHARACTERS_ON_LOOP or chat.documents:
        return await asyncio.to_thread(tokenizer.render, chat)
    return tokenizer.render(chat)


def num_tokens_to_keep(options: Options, card: ModelCard) -> int | None:
    """Resolve truncate_prompt_tokens, where -1 keeps as many as leave room for the output."""
    if options.truncate_prompt_tokens == 0:
        raise RequestError(
            "truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens"
        )
    if options.truncate_prompt_tokens != -1:
        return options.truncate_prompt_tokens
    if card.embeds:
        return card.max_model_len
    num_output_tokens = 1 if options.max_tokens is None else options.max_tokens
    return max(1, card.max_model_len - num_output_tokens)


class PromptTokenizer:
    """Tokenizes one request's prompts, and truncates them if it asks for that.

    It tokenizes as little as it can of a text that is going to be refused or truncated.
    """

    def __init__(
        self, request: FrontendRequest, tokenizer: Tokenizer, card: ModelCard, limits: LimitSettings
    ) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._card = card
        self._limits = limits
        self._num_kept = num_tokens_to_keep(request.options, card)
        # By default, generation keeps the end of a prompt and an embedding keeps its start.
        side = request.options.truncation_side
        self._keeps_start = side == "right" if side else card.embeds
        if request.chat:
            self._param = "messages"
        elif request.pairs:
            self._param = "documents"
        else:
            self._param = "input" if card.embeds else "prompt"

    async def tokenize(self, prompts: Chat | Sequence[Prompt]) -> list[TokenizedPrompt]:
        """Raise RequestError at the first prompt that does not fit."""
        if isinstance(prompts, Chat):
            prompts = [await render(self._tokenizer, prompts)]
        tokenized: list[TokenizedPrompt] = []
        for batch in split_into_batches(prompts):
            shortened = [await self._shorten(prompt) for prompt in batch]
            encoded = await self._encode(shortened)
            for given, short, token_ids in zip(batch, shortened, encoded, strict=True):
                kept = self._truncate(token_ids)
                was_truncated = len(kept) < len(token_ids)
                if isinstance(given, str) and len(short) < len(given) and not was_truncated:
                    # The tokens to keep reach into the text that was left out.
                    check_text_size(utf8_length(given), self._limits, self._param)
                self._check_tokens(kept, given)
                tokenized.append(TokenizedPrompt(kept, was_truncated))
        return tokenized

    async def tokenize_with_images(self, model: Model) -> TokenizedPrompt:
        request = self._request
        prompt = request.inputs if isinstance(request.inputs, Chat) else request.inputs[0]
        asked = request.options.add_special_tokens
        tokenizer = ImagePromptTokenizer(
            model,
            request.images,
            self._limits,
            add_special_tokens=adds_special_tokens(asked, is_chat=bool(request.chat)),
            max_tokens=None if self._num_kept else self._card.max_model_len,
        )
        token_ids, images = await tokenizer.tokenize(prompt)
        was_truncated = bool(self._num_kept and self._num_kept < len(token_ids))
        if self._num_kept and was_truncated:
            start = 0 if self._keeps_start else len(token_ids) - self._num_kept
            kept, images = spans.truncate(images, range(start, start + self._num_kept))
            token_ids = token_ids[kept.start : kept.stop]
        self._check_tokens(token_ids, token_ids)
        return TokenizedPrompt(token_ids, was_truncated, images=images)

    async def tokenize_pairs(self, pairs: Sequence[Pair]) -> list[TokenizedPrompt]:
        """Join each pair into one prompt, for a cross-encoder."""
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        encoded: dict[str, list[int]] = {}
        for batch in split_into_batches(texts):
            shortened = [await self._shorten(text) for text in batch]
            encoded |= zip(batch, await self._encode(shortened, is_bare=True), strict=True)

        template = self._tokenizer.pair_template
        tokenized = []
        for pair in pairs:
            first = encoded[pair.query]
            second = encoded[pair.document]
            if self._num_kept:
                room = max(0, self._num_kept - template.num_special_tokens)
                first_length, second_length = truncated_lengths(len(first), len(second), room)
                first = self._cut(first, first_length)
                second = self._cut(second, second_length)
            token_ids, type_ids = template.apply(first, second)
            self._check_tokens(token_ids, pair)
            tokenized.append(TokenizedPrompt(token_ids, False, type_ids if any(type_ids) else ()))
        return tokenized

    def _cut(self, token_ids: list[int], length: int) -> list[int]:
        return token_ids[:length] if self._keeps_start else token_ids[len(token_ids) - length :]

    async def _shorten(self, prompt: Prompt) -> Prompt:
        """Leave out text that truncation would drop. With no truncation, refuse a huge text."""
        if not isinstance(prompt, str):
            return prompt
        if not self._num_kept:
            await self._refuse_if_far_too_long(prompt)
            return prompt
        max_characters = self._card.max_model_len * MAX_CHARACTERS_PER_TOKEN
        text = prompt[:max_characters] if self._keeps_start else prompt[-max_characters:]
        max_bytes = self._limits.max_tokenize_bytes
        if utf8_length(text) <= max_bytes:
            return text
        raw = text.encode(errors="replace")
        raw = raw[:max_bytes] if self._keeps_start else raw[-max_bytes:]
        return raw.decode(errors="ignore")

    async def _refuse_if_far_too_long(self, text: str) -> None:
        context = self._card.max_model_len
        is_too_long = len(text) > context * MAX_CHARACTERS_PER_TOKEN
        is_suspect = len(text) > max(SHORT_TEXT_BYTES, context * USUAL_CHARACTERS_PER_TOKEN)
        if is_suspect and not is_too_long:
            is_too_long = await surely_has_more_tokens(self._tokenizer, text, context)
        if is_too_long:
            reason = f"{self._place_of(text)} has {len(text)} characters; {HOW_TO_CUT}"
            raise context_exceeded(self._card, reason, self._param)

    async def _encode(self, prompts: Sequence[Prompt], *, is_bare: bool = False) -> list[list[int]]:
        """Encode the texts in one batch. Prompts that are token ids already stay as they are."""
        request = self._request
        encoded = await encode(
            self._tokenizer,
            [prompt for prompt in prompts if isinstance(prompt, str)],
            self._limits,
            param=self._param,
            add_special_tokens=not is_bare
            and adds_special_tokens(request.options.add_special_tokens, is_chat=bool(request.chat)),
        )
        remaining = iter(encoded)
        return [next(remaining) if isinstance(prompt, str) else prompt for prompt in prompts]

    def _truncate(self, token_ids: list[int]) -> list[int]:
        """An embedding also keeps the special tokens at the end that is cut."""
        num_kept = self._num_kept
        if not num_kept or len(token_ids) <= num_kept:
            return token_ids
        if not self._card.embeds:
            return self._cut(token_ids, num_kept)
        if self._keeps_start:
            closing = self._tokenizer.closing_tokens(token_ids)
            opening = token_ids[: max(0, num_kept - len(closing))]
            return (opening + closing)[-num_kept:]
        opening = [each for each in token_ids[:1] if each in self._tokenizer.special_ids]
        return opening + token_ids[len(token_ids) - num_kept + len(opening) :]

    def _check_tokens(self, token_ids: list[int], given: Prompt | Pair) -> None:
        """A prompt must leave room in the context for one output token."""
        generates = not self._card.embeds and self._request.options.max_tokens != 0
        max_tokens = self._card.max_model_len - 1 if generates else self._card.max_model_len
        if len(token_ids) > max_tokens:
            reason = f"{self._place_of(given)} has {len(token_ids)}; {HOW_TO_CUT}"
            raise context_exceeded(self._card, reason, self._param)
        check_prompt(token_ids, self._card, self._param)

    def _place_of(self, given: Prompt | Pair) -> str:
        """Name one of several inputs by its index, such as input[3]."""
        request = self._request
        if isinstance(request.inputs, Chat) or request.num_prompts == 1:
            return self._param
        for index, pair in enumerate(request.pairs):
            if given in (pair, pair.document):
                return f"documents[{index}]"
        if request.pairs or isinstance(given, Pair):
            return "the query"
        return f"{self._param}[{list(request.inputs).index(given)}]"
