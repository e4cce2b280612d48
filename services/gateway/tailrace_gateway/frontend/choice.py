"""Turns one request's tokens into text. The result does not depend on how they were grouped."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tailrace_gateway.frontend.stop_strings import StopStrings
from tailrace_gateway.frontend.tokenizer import Tokenizer


@dataclass(slots=True)
class Delta:
    """What one choice gained. A whole answer is its deltas joined."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    stop_reason: str | int | None = None  # the stop string or token; None for the model's own EOS
    num_cached_tokens: int = 0

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.num_cached_tokens += later.num_cached_tokens


@dataclass(frozen=True)
class Decoding:
    stop: Sequence[str] = ()
    stop_token_ids: frozenset[int] = frozenset()
    eos_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    include_stop: bool = False
    skip_special_tokens: bool = True


class ChoiceDecoder:
    def __init__(self, index: int, tokenizer: Tokenizer, decoding: Decoding) -> None:
        self._index, self._tokenizer, self._decoding = index, tokenizer, decoding
        self._hidden = tokenizer.special_ids if decoding.skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(decoding.stop, include=decoding.include_stop)
        self._count = 0

    def feed(self, tokens: Iterable[int], *, last: bool) -> Delta:
        """Tokens past a stop string are dropped. Do not feed again after a finish."""
        delta, decoding, stops = Delta(self._index), self._decoding, self._stops
        for token in tokens:
            self._count += 1
            delta.token_ids.append(token)
            is_stop = token in decoding.stop_token_ids
            if token not in self._hidden and (not is_stop or decoding.include_stop):
                piece = self._utf8.decode(self._tokenizer.token_bytes(token))
                delta.text += stops.feed(piece, armed=self._count > decoding.min_tokens)
                if stops.matched is not None:
                    delta.finish_reason, delta.stop_reason = "stop", stops.matched
                    return delta
            if is_stop:
                delta.finish_reason = "stop"
                delta.stop_reason = None if token in decoding.eos_token_ids else token
                break
        if last or delta.finish_reason:
            delta.text += stops.held + self._utf8.decode(b"", final=True)
            delta.finish_reason = delta.finish_reason or "length"
        return delta
