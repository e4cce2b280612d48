"""Tokenizes and detokenizes in bounded memory. A tokenizer needs over 100 bytes for each byte."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

from tailrace_gateway.frontend.limits.checks import check_text_size
from tailrace_gateway.frontend.limits.semaphore import WeightedSemaphore
from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import LimitSettings

T = TypeVar("T")

# Text up to this size never waits, since the number of threads already bounds its memory.
SHORT_TEXT_BYTES = 64 << 10
MAX_TOKENS_ADDED_BY_A_CUT = 256  # more than cutting a text in two can add to its token count

# All APIs share a model's tokenizer, and so they share its limit.
_bytes_in_progress: WeakKeyDictionary[Tokenizer, WeightedSemaphore] = WeakKeyDictionary()


async def run_within_limit(
    tokenizer: Tokenizer, work: Callable[[], Awaitable[T]], *, size: int, limit: int
) -> T:
    """Run work on `size` bytes of text, once the tokenizer's long texts together fit `limit`."""
    if size <= SHORT_TEXT_BYTES:
        return await work()
    semaphore = _bytes_in_progress.setdefault(tokenizer, WeightedSemaphore())
    await semaphore.acquire(size, limit=limit)
    # A thread runs on when its caller is cancelled, so its bytes count until it really ends.
    task = asyncio.ensure_future(work())
    task.add_done_callback(lambda _: semaphore.release(size))
    return await asyncio.shield(task)


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def split_into_batches(prompts: Sequence[T]) -> Iterator[list[T]]:
    """Group neighbouring prompts whose texts are short together. A long text stays alone."""
    batch: list[T] = []
    size = 0
    for prompt in prompts:
        length = utf8_length(prompt) if isinstance(prompt, str) else 0
        if batch and size + length > SHORT_TEXT_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(prompt)
        size += length
    yield batch


async def encode(
    tokenizer: Tokenizer,
    texts: list[str],
    limits: LimitSettings,
    *,
    param: str,
    add_special_tokens: bool,
) -> list[list[int]]:
    sizes = [utf8_length(text) for text in texts]
    check_text_size(max(sizes, default=0), limits, param)
    return await run_within_limit(
        tokenizer,
        lambda: tokenizer.encode(texts, add_special_tokens=add_special_tokens),
        size=sum(sizes),
        limit=limits.max_tokenize_bytes,
    )


async def detokenize(tokenizer: Tokenizer, token_ids: Sequence[int], limits: LimitSettings) -> str:
    size = 0
    for token_id, count in Counter(token_ids).items():
        size += count * max(1, len(tokenizer.token_bytes(token_id)))
    check_text_size(size, limits, "tokens")
    return await run_within_limit(
        tokenizer,
        lambda: asyncio.to_thread(tokenizer.decode, token_ids),
        size=size,
        limit=limits.max_tokenize_bytes,
    )


async def surely_has_more_tokens(tokenizer: Tokenizer, text: str, count: int) -> bool:
    """Count a text's tokens piece by piece, and stop as soon as they must be over `count`."""
    lower_bound = 0
    for start in range(0, len(text), SHORT_TEXT_BYTES):
        piece = text[start : start + SHORT_TEXT_BYTES]
        [token_ids] = await tokenizer.encode([piece], add_special_tokens=False)
        lower_bound += max(0, len(token_ids) - MAX_TOKENS_ADDED_BY_A_CUT)
        if lower_bound > count:
            return True
    return False
