"""Tokenizes and detokenizes in bounded memory. A tokenizer takes over 100 bytes for each byte."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from http import HTTPStatus
from typing import TypeVar
from weakref import WeakKeyDictionary

from tailrace_gateway.frontend.tokenizer import Tokenizer
from tailrace_gateway.settings import LimitSettings
from tailrace_shared.errors import RequestError

T = TypeVar("T")

SHORT_BYTES = 64 << 10  # needs no turn: the number of threads bounds its memory
TOKENS_A_CUT = 256  # more than cutting a text in two adds to its tokens


class Turns:
    """Runs work first come, first served, while its sizes together stay within a limit."""

    def __init__(self) -> None:
        self._line = asyncio.Lock()
        self._finished = asyncio.Event()
        self._in_progress = 0

    async def run(self, work: Callable[[], Awaitable[T]], size: int, limit: int) -> T:
        if size <= SHORT_BYTES:
            return await work()
        async with self._line:
            while self._in_progress and self._in_progress + size > limit:
                self._finished.clear()
                await self._finished.wait()
            self._in_progress += size
        # A thread goes on when its caller is cancelled, so it must keep its turn too.
        task = asyncio.ensure_future(work())
        task.add_done_callback(lambda _: self._finish(size))
        return await asyncio.shield(task)

    def _finish(self, size: int) -> None:
        self._in_progress -= size
        self._finished.set()


_turns: WeakKeyDictionary[Tokenizer, Turns] = WeakKeyDictionary()


def turns_of(tokenizer: Tokenizer) -> Turns:
    """Every door shares a model's tokenizer, and so its turns."""
    if tokenizer not in _turns:
        _turns[tokenizer] = Turns()
    return _turns[tokenizer]


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def check_text_size(size: int, limits: LimitSettings, param: str) -> None:
    if size > limits.max_tokenize_bytes:
        raise RequestError(
            f"the text of {param} must be at most {limits.max_tokenize_bytes} bytes "
            f"(--max-tokenize-bytes), not {size}",
            param,
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )


def batches(prompts: Sequence[T]) -> Iterator[list[T]]:
    """Runs of prompts whose texts are short together. A long text is alone."""
    batch: list[T] = []
    size = 0
    for prompt in prompts:
        length = utf8_length(prompt) if isinstance(prompt, str) else 0
        if batch and size + length > SHORT_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(prompt)
        size += length
    yield batch


async def encode(
    tokenizer: Tokenizer, texts: list[str], limits: LimitSettings, param: str, *, special: bool
) -> list[list[int]]:
    sizes = list(map(utf8_length, texts))
    check_text_size(max(sizes, default=0), limits, param)
    return await turns_of(tokenizer).run(
        lambda: tokenizer.encode(texts, add_special_tokens=special),
        sum(sizes),
        limits.max_tokenize_bytes,
    )


async def surely_has_more_tokens(tokenizer: Tokenizer, text: str, count: int) -> bool:
    """Counts piece by piece, and stops as soon as the answer is yes."""
    at_least = 0
    for start in range(0, len(text), SHORT_BYTES):
        piece = text[start : start + SHORT_BYTES]
        [ids] = await tokenizer.encode([piece], add_special_tokens=False)
        at_least += max(0, len(ids) - TOKENS_A_CUT)
        if at_least > count:
            return True
    return False


async def detokenize(tokenizer: Tokenizer, ids: Sequence[int], limits: LimitSettings) -> str:
    counts = Counter(ids).items()
    size = sum(max(1, len(tokenizer.token_bytes(token))) * count for token, count in counts)
    check_text_size(size, limits, "tokens")
    return await turns_of(tokenizer).run(
        lambda: asyncio.to_thread(tokenizer.decode, ids), size, limits.max_tokenize_bytes
    )
